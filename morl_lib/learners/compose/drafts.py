"""A prompt in parts, and how the parts are written out."""

import re
import warnings
from typing import Any, NamedTuple

import pandas as pd

from morl_lib.learners.compose.options import Options
from morl_lib.models.hf import ANSWER
from morl_lib.models.pretrained import load_tokenizer, tokenize
from morl_lib.task import Task, fill

QUOTES = {'"': '"', "'": "'", "“": "”", "«": "»", "`": "`"}
EXAMPLES = 4
MERIT = "merit of output"

Feature = tuple[Any, ...]  # its kind, and then which one it is


class Example(NamedTuple):
    input: str
    output: str
    text: str  # as it stands in a prompt
    merit: float  # of one of the run's own outputs: from 0 for the worst of all to 1 for the best


class Draft(NamedTuple):
    instruction: str
    tokens: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()
    repeated: bool = False
    """Whether the instruction and tokens stand before each example, and not only the first."""
    tokens_first: bool = False

    def head(self) -> str:
        tokens = "".join(self.tokens)
        if self.tokens_first and tokens and self.instruction:
            return f"{tokens.lstrip()} {self.instruction}"
        return self.instruction + tokens

    def features(self) -> list[Feature]:
        """What it may share with other drafts. The last example sways a model most."""
        parts: list[Feature] = [("instruction", self.instruction)]
        parts += [("token", token) for token in self.tokens]
        if self.tokens and self.instruction:
            parts.append(("layout", "tokens first" if self.tokens_first else "tokens last"))
        if self.examples:
            parts += [("examples",), ("layout", self.repeated), ("last", self.examples[-1].text)]
            parts += [("count", number) for number in range(1, len(self.examples))]
            parts += [("example", example.text) for example in self.examples]
        return parts


class Writer:
    def __init__(self, options: Options, task: Task, tables: list[pd.DataFrame]) -> None:
        self.task, self.model = task, task.model.pretrained()
        self.masked = self.model is not None and self.model.is_masked()
        self.form = options.example or example_form(task.model.adapt(task.template))
        self.most_examples = EXAMPLES if options.examples is None else options.examples
        if options.examples is None and self.masked:
            self.most_examples = 0
        elif options.examples is None and "{input}" in task.template.partition("{prompt}")[0]:
            self.most_examples = 0
            warnings.warn(
                "`compose` shows no examples, since they would stand between the input and its "
                "output. For examples, put {prompt} before {input} in the template.",
                stacklevel=1,
            )
        # The template's own line breaks after the prompt also part the examples.
        after = task.template.partition("{prompt}")[2]
        self.gap = after[: len(after) - len(after.lstrip("\n"))]
        self.tokenizer = self.model.pinned() if self.model else options.tokenizer
        room = [options.max_tokens, self.room(tables)]
        self.most_tokens = min((tokens for tokens in room if tokens is not None), default=None)

    def room(self, tables: list[pd.DataFrame]) -> int | None:
        """The tokens that the longest input leaves for a prompt, less a few to spare."""
        if not self.model:
            return None
        rows = pd.concat(tables).assign(prompt="")
        prefixes = self.model.prefixes(self.task.texts(rows))
        needs = self.model.needs(prefixes, self.model.limits(rows["input"].tolist()))
        return self.model.context() - max(needs) - 4

    def example(self, row: dict[str, Any], output: str) -> Example:
        word = ((self.model and self.model.labels) or {}).get(output.strip(), output)
        fields = {name: row[name] for name in ("input", *self.task.columns)}
        text = fill(self.form, fields | {"output": word.strip(), "prompt": ""})
        return Example(row["input"], output, text.strip("\n"), row.get(MERIT, 0.0))

    def write(self, draft: Draft) -> str:
        head, gap = draft.head(), self.gap or "\n"
        examples = [example.text for example in draft.examples]
        if not examples:
            return head
        if draft.repeated and head:
            return gap.join([*(head + self.gap + example for example in examples), head])
        # Either way, the input then stands as those of the examples do.
        return gap.join(filter(None, [head, *examples])) + ("" if self.gap else gap)

    def size(self, text: str) -> int:
        options = {"add_special_tokens": False, "verbose": False}
        return len(tokenize(load_tokenizer(self.tokenizer), [text], **options)[0])

    def fits(self, draft: Draft) -> bool:
        return self.most_tokens is None or self.size(self.write(draft)) <= self.most_tokens


def example_form(template: str) -> str:
    """The template without its prompt, and then the output, which closes a quote if one is open."""
    bare = template.replace("{prompt}", "")
    if ANSWER in bare:
        return bare.replace(ANSWER, "{output}")
    if closing := QUOTES.get(last := bare[-1]):
        is_open = closing != last or re.sub(r"\w'\w", "", bare).count(last) % 2 == 1
        if is_open and not bare.endswith(("}" + last, last * 2)):
            return f"{bare}{{output}}{closing}"
    return bare + ("{output}" if bare[-1].isspace() else " {output}")
