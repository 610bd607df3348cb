"""A candidate is a prompt in parts. This module renders, measures, samples and mutates them."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from morl_lib.engine.pretrained import load_tokenizer, tokenize
from morl_lib.rewards.builtin import opening
from morl_lib.runs.job import Job
from morl_lib.runs.layout import fill_fields, rough_tokens
from morl_lib.runs.prompt import Layout, Parts, Prompt, example_form
from morl_lib.runs.rows import cross

T = TypeVar("T")
Feature = tuple[Any, ...]  # a kind, such as "token", followed by what identifies the feature

TYPICAL_EXAMPLES = 4  # in a candidate; with more examples than this, each has less effect
TURN_TOKENS = 10  # tokens that a chat template adds to each example
MOST_FOR_OUTPUT = 1 / 4  # the largest share of the context that is kept free for a long output
SPARE_TOKENS = 4  # kept free, since joined texts may tokenize differently at the boundary

# The probability of each choice, when a candidate is sampled or mutated.
REPEAT_INSTRUCTION = 0.3
LEAVE_OUT_INSTRUCTION = 0.25  # only if there are learned tokens
TAKE_UNTRIED_WORD = 0.7
DROP_TOKEN = 0.1
ANOTHER_CHANGE = 0.5
DRAWS = 3  # to add an example, draw this many and keep the one with the rarest first word


class MeasuredExample(NamedTuple):
    """A few-shot example, with its token count and how good its output is."""

    fields: tuple[tuple[str, str], ...]
    """The name and text of each field of the template, followed by those of the `output`."""
    key: str
    """The key of its row, which copies of that row share."""
    tokens: int
    merit: float
    """How its own rewards rank, if they are known: from 0 for the worst to 1 for the best."""

    @property
    def output(self) -> str:
        return self.fields[-1][1]

    @property
    def expansion(self) -> float:
        """The log ratio of output length to input length, which a model tends to imitate."""
        _, text = self.fields[0]
        return float(np.log((len(self.output) + 1) / (len(text) + 1)))


class Candidate(NamedTuple):
    instruction: str
    layout: Layout = "message"
    tokens: tuple[str, ...] = ()
    examples: tuple[MeasuredExample, ...] = ()
    nearest: int = 0
    repeated: bool = False
    """Whether the instruction and tokens precede every example, instead of only the first."""
    tokens_first: bool = False

    @property
    def size(self) -> int:
        return len(self.examples) + self.nearest

    def head(self) -> str:
        """The instruction with the learned tokens."""
        tokens = "".join(self.tokens)
        if self.tokens_first and tokens and self.instruction:
            return f"{tokens.lstrip()} {self.instruction}"
        return self.instruction + tokens

    def features(self, usual_expansion: float) -> dict[Feature, float]:
        """The candidate's features for the regression in `Estimates`, with the value of each."""
        features: dict[Feature, float] = {("instruction", self.instruction): 1}
        features |= {("token", token): 1 for token in self.tokens}
        if self.tokens and self.instruction:
            features["order", self.tokens_first] = 1
        if self.size:
            features |= {
                ("examples",): 1,
                ("layout", self.layout): 1,
                ("order", self.repeated, 0): 1,
            }
        # The gain from one more example shrinks as they grow in number.
        features |= {("count", n): n**-0.5 for n in range(2, self.size + 1)}
        if self.nearest:
            features["nearest",] = 1
            features |= {("count", "nearest", n): n**-0.5 for n in range(2, self.nearest + 1)}
        if self.examples:
            weight = (TYPICAL_EXAMPLES / self.size) ** 0.5
            features |= {("example", example.fields): weight for example in self.examples}
            expansion = np.mean([example.expansion for example in self.examples]) - usual_expansion
            features["expansion",] = float(expansion) * len(self.examples) / self.size
            if not self.nearest:
                features["last", self.examples[-1].fields] = 1  # the last sways a model most
        return features


class Writer:
    """Renders candidates as prompts, counts their tokens, and checks them against the limit."""

    def __init__(self, job: Job, form: str | None, max_tokens: int | None, tokenizer: str) -> None:
        self.job = job
        self.task = job.task
        self.form = form or example_form(job.task.template)
        self.model = job.task.local_model
        self.max_tokens = max_tokens
        self.tokenizer = self.model.pinned() if self.model else tokenizer
        self.count: Callable[[str], int] = cache(self._count)
        self.write: Callable[[Candidate], Prompt] = cache(self._write)
        self.context_left = self.free_context()
        self.limit = min(self.context_left, max_tokens or np.inf)
        self.pool_tokens: list[int] = []  # of each possible nearest example, the longest first

    def _count(self, text: str) -> int:
        if not (self.model or self.max_tokens):  # a rough count needs no download
            return rough_tokens(text)
        tokenizer = load_tokenizer(self.tokenizer)
        return len(tokenize(tokenizer, [text], add_special_tokens=False, verbose=False)[0])

    def _write(self, candidate: Candidate) -> Prompt:
        examples = tuple(dict(example.fields) for example in candidate.examples)
        head = candidate.head()
        parts = Parts(head, examples, candidate.nearest, candidate.layout, candidate.repeated)
        if candidate.size:
            parts = parts._replace(form=self.form)
        return Prompt.of(parts, self.task.template, self.job.pool if candidate.nearest else None)

    def free_context(self) -> float:
        """The tokens that the longest input and its output leave for a prompt."""
        model = self.model
        if not model:
            return np.inf
        rows = pd.concat([self.job.train, self.job.validation])
        requests = self.task.requests(rows.assign(prompt=""))
        output_tokens = min(model.room or 0, int(MOST_FOR_OUTPUT * model.context()))
        limits = [max(limit, output_tokens) for limit in model.least_limits(requests)]
        return (
            model.context()
            - max(model.context_needed(model.prefixes(requests), limits))
            - SPARE_TOKENS
        )

    def example(self, fields: dict[str, str], key: str = "", merit: float = 0) -> MeasuredExample:
        tokens = self.count(fill_fields(self.form, fields))
        return MeasuredExample(tuple(fields.items()), key, tokens, merit)

    def measure_pool(self) -> None:
        sizes = [self.example(row).tokens for row in self.job.pool.rows]
        self.pool_tokens = sorted(sizes, reverse=True)
        self.mean_pool_tokens = float(np.mean(sizes))

    def tokens(self, candidate: Candidate, at_worst: bool = False) -> float:
        """A candidate's tokens, estimated from its parts, for an average input or for the worst."""
        head = self.count(candidate.head())
        each = TURN_TOKENS if candidate.layout == "turns" else 1 + head * candidate.repeated
        shown = sum(example.tokens for example in candidate.examples)
        tokens: float = head + shown + each * candidate.size
        if candidate.nearest:
            usual = candidate.nearest * self.mean_pool_tokens
            tokens += sum(self.pool_tokens[: candidate.nearest]) if at_worst else usual
        return tokens

    def may_fit(self, candidate: Candidate) -> bool:
        """Whether a candidate fits the limit by an estimate of its tokens, which errs high."""
        return self.tokens(candidate, at_worst=True) <= self.limit + candidate.size

    def fits(self, candidate: Candidate) -> bool:
        """Whether a candidate fits the limit, by an exact count where there is one."""
        if candidate.nearest:
            return self.tokens(candidate, at_worst=True) <= self.limit
        prompt = self.write(candidate)
        if self.max_tokens and self.count(prompt) > self.max_tokens:
            return False
        if not self.model or self.tokens(candidate) < self.context_left / 2:
            return True
        pairs = cross([prompt, ""], self.job.train[:1])
        with_it, without = self.model.prefixes(self.task.requests(pairs))
        return len(with_it) - len(without) <= self.context_left


class CandidateProposer:
    """Samples and mutates candidates, from the available instructions, examples and words."""

    def __init__(
        self,
        writer: Writer,
        rng: np.random.Generator,
        instructions: list[str],
        layouts: list[Layout],
        most_examples: int,
        most_nearest: int,
    ) -> None:
        self.writer = writer
        self.rng = rng
        self.instructions = instructions
        self.layouts = layouts
        self.most_examples = most_examples
        self.most_nearest = most_nearest
        self.examples: list[MeasuredExample] = []
        self.length = 0  # how many learned tokens a candidate has
        self.words: list[str] = []
        self.untried: list[str] = []

    def pick(self, choices: Sequence[T]) -> T:
        return choices[int(self.rng.integers(len(choices)))]

    def happens(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def sizes(self, most: int) -> list[int]:
        """The numbers of examples to survey: 1, 2, 4 and so on, and `most`."""
        return sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})

    def with_example(self, examples: Sequence[MeasuredExample]) -> list[MeasuredExample]:
        """Add an example from an unused row, preferring a rare first word, to balance labels."""
        keys = {example.key for example in examples}
        free = [example for example in self.examples if example.key not in keys]
        if not free:
            return list(examples)
        openings = Counter(first_word(example.output) for example in examples)
        drawn = [self.pick(free) for _ in range(DRAWS)]
        return [*examples, min(drawn, key=lambda example: openings[first_word(example.output)])]

    def examples_for(
        self, count: int, kept: Sequence[MeasuredExample] = ()
    ) -> tuple[MeasuredExample, ...]:
        """`count` examples, of which the `kept` ones come last."""
        examples = list(kept)[::-1]
        for _ in range(count - len(examples)):
            examples = self.with_example(examples)
        return tuple(examples[:count][::-1])

    def random(self, size: int) -> Candidate:
        tokens = tuple(self.word() for _ in range(self.length))
        instruction, layout = self.instruction(), self.pick(self.layouts)
        candidate = Candidate(instruction, layout, tokens, self.examples_for(size))
        candidate = candidate._replace(repeated=self.happens(REPEAT_INSTRUCTION))
        candidate = candidate._replace(tokens_first=self.happens(0.5))
        return self.tidied(candidate)

    def word(self) -> str:
        is_new = self.untried and self.happens(TAKE_UNTRIED_WORD)
        return self.pick(self.untried if is_new else self.words)

    def instruction(self) -> str:
        if self.length and self.happens(LEAVE_OUT_INSTRUCTION):
            return ""
        return self.pick(self.instructions)

    def changed(self, candidate: Candidate) -> Candidate:
        """The candidate with one or more parts replaced, added, dropped or moved."""
        changes: list[Callable[[Candidate], Candidate]] = [self.change_head]
        # Listing a change several times makes it that much likelier.
        if self.length:
            changes += [self.change_token] * 4
        if self.examples:
            changes += [self.swap_example] * 3 + [self.change_size] * 2 + [self.change_order]
        if self.most_nearest:
            changes += [self.change_nearest] * 2
        for _ in range(self.rng.geometric(1 - ANOTHER_CHANGE)):
            candidate = self.pick(changes)(candidate)
        return self.tidied(candidate)

    def change_head(self, candidate: Candidate) -> Candidate:
        variants = [
            candidate._replace(instruction=self.instruction()),
            candidate._replace(layout=self.pick(self.layouts)),
            candidate._replace(repeated=not candidate.repeated),
        ]
        if candidate.tokens:
            variants.append(candidate._replace(tokens_first=not candidate.tokens_first))
        return self.pick(variants)

    def change_token(self, candidate: Candidate) -> Candidate:
        tokens = list(candidate.tokens)
        place = self.rng.integers(self.length)
        tokens[place : place + 1] = [] if self.happens(DROP_TOKEN) else [self.word()]
        return candidate._replace(tokens=tuple(tokens))

    def swap_example(self, candidate: Candidate) -> Candidate:
        examples = list(candidate.examples)
        place = int(self.rng.integers(len(examples) or 1))
        del examples[place : place + 1]
        examples[place:place] = self.with_example(examples)[len(examples) :]
        return candidate._replace(examples=tuple(examples))

    def change_size(self, candidate: Candidate) -> Candidate:
        count = len(candidate.examples)
        wanted = self.near(count)
        kept = sorted(self.rng.permutation(count)[:wanted])
        examples = [candidate.examples[place] for place in kept]
        size = min(wanted, self.most_examples)
        return candidate._replace(examples=self.examples_for(size, examples))

    def change_order(self, candidate: Candidate) -> Candidate:
        order = self.rng.permutation(len(candidate.examples))
        return candidate._replace(examples=tuple(candidate.examples[place] for place in order))

    def change_nearest(self, candidate: Candidate) -> Candidate:
        return candidate._replace(nearest=min(self.near(candidate.nearest), self.most_nearest))

    def near(self, count: int) -> int:
        return self.pick([count // 2, max(count - 1, 0), count + 1, 2 * count])

    def tidied(self, candidate: Candidate) -> Candidate:
        """Drop leading examples until a candidate fits, and reset choices that have no effect."""
        if candidate.layout == "turns" or not candidate.head():
            candidate = candidate._replace(repeated=False)
        while candidate.size and (
            candidate.size > self.most_examples or not self.writer.may_fit(candidate)
        ):
            if candidate.examples:
                candidate = candidate._replace(examples=candidate.examples[1:])
            else:
                candidate = candidate._replace(nearest=candidate.nearest - 1)
        if not candidate.size:
            candidate = candidate._replace(layout=self.layouts[0], repeated=False)
        if not (candidate.tokens and candidate.instruction):
            candidate = candidate._replace(tokens_first=False)
        return candidate


first_word = cache(opening)
