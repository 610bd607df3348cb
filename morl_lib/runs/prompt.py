"""A prompt that knows its parts: its instruction, its examples and their layout."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from os import PathLike
from typing import Any, Literal, NamedTuple, Self

from morl_lib.engine.stops import open_quote
from morl_lib.runs import layout
from morl_lib.runs.layout import MASK
from morl_lib.runs.saving.storage import as_path, write_bytes
from morl_lib.runs.show.text import quote

Example = dict[str, Any]  # a row's fields in the template, and its `output`
Layout = Literal["message", "turns", "raw"]

MOST_QUOTED = 2  # examples in a prompt's summary
OPENING = 20  # characters that are quoted of each


class Parts(NamedTuple):
    instruction: str
    examples: tuple[Example, ...] = ()
    nearest: int = 0
    """How many examples follow those, chosen for each input."""
    layout: Layout = "message"
    """How a chat model gets it: in one user's "message", as "turns", or as "raw" text."""
    repeated: bool = False
    """Whether the instruction stands before each example, and not only the first."""
    form: str = ""
    """How an example is written, unless it is a chat turn."""
    words: dict[str, Any] | None = None
    """If they are learned, each label's weighted `words`, their `tokens`, and a `bias`."""


class ExamplePool:
    """The rows that nearest examples are drawn from."""

    def __init__(self, rows: list[Example]) -> None:
        self.rows = rows

    @cached_property
    def nearest(self) -> Callable[[Mapping[str, Any]], list[Example]]:
        from morl_lib.optimizer.nearest import nearest_among

        return nearest_among(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExamplePool, (self.rows,)


class Prompt(str):
    """As a string it is the prompt's text. `score`, `compare` and `export` also use its layout."""

    parts: Parts
    pool: ExamplePool | None
    params: dict[str, Any]
    """The settings of the run that it came from."""

    def __new__(
        cls, text: str, parts: Parts | None = None, pool: ExamplePool | None = None
    ) -> Self:
        prompt = super().__new__(cls, text)
        prompt.parts = parts or Parts(str(text))
        prompt.pool = pool if prompt.parts.nearest else None
        prompt.params = {}
        return prompt

    def __eq__(self, other: object) -> bool:
        """Prompts that runs have returned are equal only if their label words are too.

        Inside a run, a prompt is known by its text alone.
        """
        if isinstance(other, Prompt) and self.params and other.params and self.words != other.words:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @classmethod
    def of(cls, parts: Parts, template: str, pool: ExamplePool | None = None) -> Self:
        """Build the text from parts. A run tells prompts apart by text, so the text shows them."""
        examples = list(parts.examples)
        if parts.layout == "turns" and examples:
            *turns, _ = layout.conversation(parts._asdict(), template, examples, examples[0])
            lines = [f"{role}: {text}" for role, text in turns[1:]]
            text = "\n".join(filter(None, [parts.instruction, *lines]))
        else:
            text = layout.prompt_text(parts._asdict(), template, examples)
        if parts.nearest:
            how = ", as turns" if parts.layout == "turns" else ", repeated" * parts.repeated
            text += f"\n[nearest examples: {parts.nearest}{how}]"
        return cls(text, parts, pool)

    @property
    def instruction(self) -> str:
        return self.parts.instruction

    @property
    def examples(self) -> list[Example]:
        """The fixed examples, which every input gets."""
        return list(self.parts.examples)

    @property
    def nearest(self) -> int:
        return self.parts.nearest

    @property
    def words(self) -> dict[str, Any] | None:
        return self.parts.words

    @cached_property
    def words_as_json(self) -> str:
        return json.dumps(self.words) if self.words else ""

    def examples_for(self, row: Mapping[str, Any]) -> list[Example]:
        if not self.pool:
            return self.examples
        return layout.with_nearest(self.examples, self.pool.nearest(row), self.nearest)

    def fixed_for(self, row: Mapping[str, Any]) -> "Prompt":
        """The prompt that one row gets, with its nearest examples written in."""
        if not self.nearest:
            return self
        parts = self.parts._replace(examples=tuple(self.examples_for(row)), nearest=0)
        return Prompt.of(parts, self.params["template"]).from_run(self.params)

    def turns(
        self, template: str, row: Mapping[str, Any], escape: Callable[[str], str] = str
    ) -> list[tuple[str, str]]:
        parts = self.parts._asdict()
        return layout.conversation(parts, template, self.examples_for(row), row, escape)

    def messages(self, text: str, /, **columns: Any) -> list[dict[str, str]]:
        """What a chat model reads for one input, given any further columns by name."""
        template = self.params["template"]
        known = self.params.get("columns", [])
        needed = layout.named_in(template, known)
        if not set(needed) <= set(columns) <= set(known):
            raise TypeError(f"This prompt takes the columns {needed}, not {list(columns)}.")
        turns = self.turns(template, {"input": text, **columns})
        is_raw = self.parts.layout == "raw"
        return layout.as_messages(turns, None if is_raw else self.params["model"].get("system"))

    def export(self, path: str | PathLike[str] | None = None) -> str:
        """JSON messages if `path` ends in .json, and otherwise code that runs without morl_lib."""
        from morl_lib.optimizer import export

        pool = self.pool.rows if self.pool else []
        if path is not None and as_path(path).suffix.lower() == ".json":
            content = export.as_json(self.parts._asdict(), pool, self.params)
        else:
            content = export.as_code(self, self.parts._asdict(), pool, self.params)
        if path is not None:
            write_bytes(as_path(path), content.encode())
        return content

    def from_run(self, params: dict[str, Any]) -> "Prompt":
        """A copy that knows its run's settings, which `messages` and `export` need."""
        prompt = Prompt(self, self.parts, self.pool)
        prompt.params = params
        return prompt

    def saved(self) -> dict[str, Any]:
        """The prompt as JSON can hold it, without its pool."""
        return dict(json.loads(json.dumps({"text": self, "parts": self.parts._asdict()})))

    @classmethod
    def restored(cls, saved: Mapping[str, Any], pool: ExamplePool | None = None) -> Self:
        parts = Parts(**saved["parts"])
        return cls(saved["text"], parts._replace(examples=tuple(parts.examples)), pool)

    def summary(self, inputs: bool = False) -> str:
        """A short account of its examples, with the start of their `inputs` if asked."""
        counts = []
        if self.examples:
            counts.append(f"{len(self.examples)} fixed")
        if self.nearest:
            counts.append(f"{self.nearest} nearest")
        if not counts:
            return "no examples" if self else "no prompt"
        if not (self.nearest or inputs):
            return "1 example" if len(self.examples) == 1 else f"{len(self.examples)} examples"
        summary = " + ".join(counts)
        if not inputs:
            return summary
        summary += {"turns": ", as turns", "raw": ", as plain text"}.get(self.parts.layout, "")
        if self.parts.repeated:
            summary += ", instruction repeated"
        openings = [quote(example["input"][:OPENING]) for example in self.examples]
        if len(openings) > MOST_QUOTED:
            openings[MOST_QUOTED:] = ["…"]
        return f"{summary}: {' '.join(openings)}" if openings else summary


def as_prompt(text: str) -> Prompt:
    return text if isinstance(text, Prompt) else Prompt(text)


def example_form(template: str) -> str:
    """How an example is written: the template without its prompt, and then the output."""
    bare = template.replace("{prompt}", "")
    if MASK in bare:
        return bare.replace(MASK, "{output}")
    closing = open_quote(bare)
    if closing:
        return f"{bare}{{output}}{closing}"
    return bare + ("{output}" if bare[-1].isspace() else " {output}")


def check_texts(what: str, given: Any) -> list[str]:
    """Some strings, or one, as a list. It raises for anything else."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"{what} must be strings, not {given!r:.80}.")
    return [item if isinstance(item, Prompt) else str(item) for item in items]
