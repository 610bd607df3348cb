"""The parts that drafts are made of, and new drafts from them."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import pandas as pd

from morl_lib.learners.compose.drafts import Draft, Example, Writer
from morl_lib.learners.trials import Trials
from morl_lib.rewards.builtin import opening

T = TypeVar("T")


class Parts:
    def __init__(
        self, trials: Trials, writer: Writer, instructions: list[str], words: list[str], tokens: int
    ) -> None:
        self.writer, self.rng = writer, trials.rng
        self.instructions, self.words, self.tokens = instructions, words, tokens
        self.examples: list[Example] = []
        self.untried = list(words)

    def pick(self, choices: Sequence[T]) -> T:
        return choices[int(self.rng.integers(len(choices)))]

    def offer(self, kept: list[Example], rows: pd.DataFrame, count: int, most_inputs: int) -> None:
        """Offer the examples `kept`, and the first `count` of `rows`, each with its `output`."""
        pool = {example.text: example for example in kept}
        limit = self.writer.most_tokens
        candidates = (
            self.writer.example(row, row["output"]) for row in rows[: 8 * count].to_dict("records")
        )
        # One that takes over half of the room leaves none for a second, so those come last.
        ordered = sorted(
            candidates, key=lambda e: bool(limit and self.writer.size(e.text) > limit / 2)
        )
        for example in ordered:
            inputs = {other.input for other in pool.values()}
            if len(pool) < len(kept) + count and len(inputs | {example.input}) <= most_inputs:
                pool[example.text] = example
        self.examples = list(pool.values())

    def next_example(self, others: Sequence[Example]) -> list[Example]:
        """One for another input, whose output opens unlike the others'. That balances labels."""
        inputs, openings = {e.input for e in others}, Counter(opening(e.output) for e in others)
        free = [example for example in self.examples if example.input not in inputs]
        if not free:
            return []
        return [min((self.pick(free) for _ in range(3)), key=lambda e: openings[opening(e.output)])]

    def random(self) -> Draft:
        examples: list[Example] = []
        most = self.writer.most_examples
        for _ in range(most if self.rng.random() < 0.75 else self.rng.integers(most + 1)):
            examples += self.next_example(examples)
        tokens = tuple(self.word() for _ in range(self.tokens))
        repeated = self.rng.random() < 0.3
        first = self.rng.random() < 0.5 if tokens else False
        return self.trimmed(Draft(self.instruction(), tokens, tuple(examples), repeated, first))

    def word(self) -> str:
        """Most often one that no draft has had yet."""
        return self.pick(self.untried if self.untried and self.rng.random() < 0.7 else self.words)

    def instruction(self) -> str:
        """Learned tokens may do without one."""
        return "" if self.tokens and self.rng.random() < 0.25 else self.pick(self.instructions)

    def changed(self, draft: Draft) -> Draft:
        """With one or more parts replaced, added, dropped or moved."""
        for _ in range(self.rng.geometric(0.5)):
            changes = [self.change_head]
            if self.tokens:
                changes += [self.change_token] * 4
            if self.examples:
                changes += [self.change_example] * 4 + [self.change_order]
            draft = self.pick(changes)(draft)
        return self.trimmed(draft)

    def change_head(self, draft: Draft) -> Draft:
        if draft.examples and self.rng.random() < 0.4:
            return draft._replace(repeated=not draft.repeated)
        if draft.tokens and self.rng.random() < 0.4:
            return draft._replace(tokens_first=not draft.tokens_first)
        return draft._replace(instruction=self.instruction())

    def change_token(self, draft: Draft) -> Draft:
        tokens, place = list(draft.tokens), self.rng.integers(self.tokens)
        tokens[place : place + 1] = [] if self.rng.random() < 0.1 else [self.word()]
        return draft._replace(tokens=tuple(tokens))

    def change_example(self, draft: Draft) -> Draft:
        examples, place = list(draft.examples), self.rng.integers(self.writer.most_examples)
        del examples[place : place + 1]
        if self.rng.random() < 0.85:
            examples[place:place] = self.next_example(examples)
        return draft._replace(examples=tuple(examples))

    def change_order(self, draft: Draft) -> Draft:
        order = self.rng.permutation(len(draft.examples))
        return draft._replace(examples=tuple(draft.examples[i] for i in order))

    def trimmed(self, draft: Draft) -> Draft:
        """Less its first examples, until it fits."""
        while draft.examples and not self.writer.fits(draft):
            draft = draft._replace(examples=draft.examples[1:])
        return draft._replace(repeated=draft.repeated and bool(draft.examples))
