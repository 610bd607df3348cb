"""A draft is a prompt in parts. Here they are written out, measured, drawn and changed."""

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
Feature = tuple[Any, ...]  # its kind, and then which one it is

TYPICAL_EXAMPLES = 4  # in a draft; among more, each counts for less
TURN_TOKENS = 10  # that a chat template adds to an example
MOST_FOR_OUTPUT = 1 / 4  # of the context: the most that is kept free for a long reference
SPARE_TOKENS = 4  # of the context, since tokens may join differently where two texts meet

# How often a random draft, or a change to one, does each thing.
REPEAT_INSTRUCTION = 0.3
LEAVE_OUT_INSTRUCTION = 0.25  # only if there are learned tokens
TAKE_UNTRIED_WORD = 0.7
DROP_TOKEN = 0.1
ANOTHER_CHANGE = 0.5
DRAWS = 3  # random examples, of which the one with the rarest opening is added


class Example(NamedTuple):
    fields: tuple[tuple[str, str], ...]
    """The names and texts of the template's fields, and last of the `output`."""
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
        """The logarithm of its output's length over its input's, which a model tends to imitate."""
        _, text = self.fields[0]
        return float(np.log((len(self.output) + 1) / (len(text) + 1)))


class Draft(NamedTuple):
    instruction: str
    layout: Layout = "message"
    tokens: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()
    nearest: int = 0
    repeated: bool = False
    """Whether the instruction and tokens stand before each example, and not only the first."""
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
        """The draft's features for the regression in `Estimates`, with the value of each."""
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
                features["last", self.examples[-1].fields] = 1  # it sways a model most
        return features


class Writer:
    """Writes a task's drafts, and knows how many tokens each costs and may have."""

    def __init__(self, job: Job, form: str | None, max_tokens: int | None, tokenizer: str) -> None:
        self.job = job
        self.task = job.task
        self.form = form or example_form(job.task.template)
        self.model = job.task.local_model
        self.max_tokens = max_tokens
        self.tokenizer = self.model.pinned() if self.model else tokenizer
        self.count: Callable[[str], int] = cache(self._count)
        self.write: Callable[[Draft], Prompt] = cache(self._write)
        self.room = self.free_context()
        self.limit = min(self.room, max_tokens or np.inf)
        self.pool_tokens: list[int] = []  # of each row that may be a nearest example, most first

    def _count(self, text: str) -> int:
        if not (self.model or self.max_tokens):  # a rough count needs no download
            return rough_tokens(text)
        tokenizer = load_tokenizer(self.tokenizer)
        return len(tokenize(tokenizer, [text], add_special_tokens=False, verbose=False)[0])

    def _write(self, draft: Draft) -> Prompt:
        examples = tuple(dict(example.fields) for example in draft.examples)
        parts = Parts(draft.head(), examples, draft.nearest, draft.layout, draft.repeated)
        if draft.size:
            parts = parts._replace(form=self.form)
        return Prompt.of(parts, self.task.template, self.job.pool if draft.nearest else None)

    def free_context(self) -> float:
        """The tokens that the longest input and its output leave for a prompt."""
        model = self.model
        if not model:
            return np.inf
        rows = pd.concat([self.job.train, self.job.validation])
        requests = self.task.requests(rows.assign(prompt=""))
        room = min(model.room or 0, int(MOST_FOR_OUTPUT * model.context()))
        limits = [max(limit, room) for limit in model.least_limits(requests)]
        return (
            model.context()
            - max(model.context_needed(model.prefixes(requests), limits))
            - SPARE_TOKENS
        )

    def example(self, fields: dict[str, str], key: str = "", merit: float = 0) -> Example:
        tokens = self.count(fill_fields(self.form, fields))
        return Example(tuple(fields.items()), key, tokens, merit)

    def measure_pool(self) -> None:
        sizes = [self.example(row).tokens for row in self.job.pool.rows]
        self.pool_tokens = sorted(sizes, reverse=True)
        self.mean_pool_tokens = float(np.mean(sizes))

    def tokens(self, draft: Draft, at_worst: bool = False) -> float:
        """A draft's tokens, estimated from its parts, for an average input or for the worst."""
        head = self.count(draft.head())
        each = TURN_TOKENS if draft.layout == "turns" else 1 + head * draft.repeated
        tokens: float = head + sum(example.tokens for example in draft.examples) + each * draft.size
        if draft.nearest:
            usual = draft.nearest * self.mean_pool_tokens
            tokens += sum(self.pool_tokens[: draft.nearest]) if at_worst else usual
        return tokens

    def may_fit(self, draft: Draft) -> bool:
        """Whether a draft fits the limit by an estimate of its tokens, which errs high."""
        return self.tokens(draft, at_worst=True) <= self.limit + draft.size

    def fits(self, draft: Draft) -> bool:
        """Whether a draft fits the limit, by an exact count where there is one."""
        if draft.nearest:
            return self.tokens(draft, at_worst=True) <= self.limit
        prompt = self.write(draft)
        if self.max_tokens and self.count(prompt) > self.max_tokens:
            return False
        if not self.model or self.tokens(draft) < self.room / 2:
            return True
        pairs = cross([prompt, ""], self.job.train[:1])
        with_it, without = self.model.prefixes(self.task.requests(pairs))
        return len(with_it) - len(without) <= self.room


class Proposer:
    """Holds the parts that are on offer, and makes new drafts of them."""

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
        self.examples: list[Example] = []
        self.length = 0  # how many learned tokens a draft has
        self.words: list[str] = []
        self.untried: list[str] = []

    def pick(self, choices: Sequence[T]) -> T:
        return choices[int(self.rng.integers(len(choices)))]

    def happens(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def sizes(self, most: int) -> list[int]:
        """The numbers of examples to survey: 1, 2, 4 and so on, and `most`."""
        return sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})

    def with_example(self, examples: Sequence[Example]) -> list[Example]:
        """Add an example of another row. Its output opens unlike the rest, to balance labels."""
        keys = {example.key for example in examples}
        free = [example for example in self.examples if example.key not in keys]
        if not free:
            return list(examples)
        openings = Counter(first_word(example.output) for example in examples)
        drawn = [self.pick(free) for _ in range(DRAWS)]
        return [*examples, min(drawn, key=lambda example: openings[first_word(example.output)])]

    def examples_for(self, count: int, kept: Sequence[Example] = ()) -> tuple[Example, ...]:
        """`count` examples, of which the `kept` ones come last."""
        examples = list(kept)[::-1]
        for _ in range(count - len(examples)):
            examples = self.with_example(examples)
        return tuple(examples[:count][::-1])

    def random(self, size: int) -> Draft:
        tokens = tuple(self.word() for _ in range(self.length))
        draft = Draft(self.instruction(), self.pick(self.layouts), tokens, self.examples_for(size))
        draft = draft._replace(repeated=self.happens(REPEAT_INSTRUCTION))
        draft = draft._replace(tokens_first=self.happens(0.5))
        return self.tidied(draft)

    def word(self) -> str:
        is_new = self.untried and self.happens(TAKE_UNTRIED_WORD)
        return self.pick(self.untried if is_new else self.words)

    def instruction(self) -> str:
        if self.length and self.happens(LEAVE_OUT_INSTRUCTION):
            return ""
        return self.pick(self.instructions)

    def changed(self, draft: Draft) -> Draft:
        """The draft with one or more parts replaced, added, dropped or moved."""
        changes: list[Callable[[Draft], Draft]] = [self.change_head]
        # Each change is listed as many times as it is likely.
        if self.length:
            changes += [self.change_token] * 4
        if self.examples:
            changes += [self.swap_example] * 3 + [self.change_size] * 2 + [self.change_order]
        if self.most_nearest:
            changes += [self.change_nearest] * 2
        for _ in range(self.rng.geometric(1 - ANOTHER_CHANGE)):
            draft = self.pick(changes)(draft)
        return self.tidied(draft)

    def change_head(self, draft: Draft) -> Draft:
        return self.pick(
            [
                draft._replace(instruction=self.instruction()),
                draft._replace(layout=self.pick(self.layouts)),
                draft._replace(repeated=not draft.repeated),
                *([draft._replace(tokens_first=not draft.tokens_first)] if draft.tokens else []),
            ]
        )

    def change_token(self, draft: Draft) -> Draft:
        tokens = list(draft.tokens)
        place = self.rng.integers(self.length)
        tokens[place : place + 1] = [] if self.happens(DROP_TOKEN) else [self.word()]
        return draft._replace(tokens=tuple(tokens))

    def swap_example(self, draft: Draft) -> Draft:
        examples = list(draft.examples)
        place = int(self.rng.integers(len(examples) or 1))
        del examples[place : place + 1]
        examples[place:place] = self.with_example(examples)[len(examples) :]
        return draft._replace(examples=tuple(examples))

    def change_size(self, draft: Draft) -> Draft:
        count = len(draft.examples)
        wanted = self.near(count)
        kept = sorted(self.rng.permutation(count)[:wanted])
        examples = [draft.examples[place] for place in kept]
        return draft._replace(examples=self.examples_for(min(wanted, self.most_examples), examples))

    def change_order(self, draft: Draft) -> Draft:
        order = self.rng.permutation(len(draft.examples))
        return draft._replace(examples=tuple(draft.examples[place] for place in order))

    def change_nearest(self, draft: Draft) -> Draft:
        return draft._replace(nearest=min(self.near(draft.nearest), self.most_nearest))

    def near(self, count: int) -> int:
        return self.pick([count // 2, max(count - 1, 0), count + 1, 2 * count])

    def tidied(self, draft: Draft) -> Draft:
        """Drop the first examples until a draft fits, and reset any choice that cannot show."""
        if draft.layout == "turns" or not draft.head():
            draft = draft._replace(repeated=False)
        while draft.size and (draft.size > self.most_examples or not self.writer.may_fit(draft)):
            if draft.examples:
                draft = draft._replace(examples=draft.examples[1:])
            else:
                draft = draft._replace(nearest=draft.nearest - 1)
        if not draft.size:
            draft = draft._replace(layout=self.layouts[0], repeated=False)
        if not (draft.tokens and draft.instruction):
            draft = draft._replace(tokens_first=False)
        return draft


first_word = cache(opening)
