"""New instructions: written by a model from a prompt's failures, or edited by a masked model."""

import math
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.engine.pretrained import whole_words
from morl_lib.engine.text import tidy_output
from morl_lib.rewards.builtin import each
from morl_lib.rewards.lengths import PromptLength
from morl_lib.runs.hf import HFModel, as_model
from morl_lib.runs.layout import MASK, fill_fields
from morl_lib.runs.ledger import Ledger, OutOfMoney, current
from morl_lib.runs.models import Model, Reply, Request
from morl_lib.runs.prompt import Prompt
from morl_lib.runs.rows import references_of
from morl_lib.runs.task import FEEDBACK, Task

REWRITES = 4  # new instructions in one round
CASES = 3  # failures that the rewriter sees for each new instruction
WORST = 12  # those cases are drawn from this many of the worst failures
REWRITER_TEMPERATURE = 0.7  # for a rewriter that is given by name, so that its rewrites differ
GOOD_ENOUGH = 0.9  # a reward at or above this is not a failure
REWRITE_TOKENS = 400
REWRITER_MONEY = 1 / 3  # the share of the remaining money that one round's rewrites may cost
REQUEST = """\
An assistant was given this instruction:
```
{instruction}
```
{examples}
It did badly on these cases:

{cases}

Work out what the task is and what went wrong. Then write a better instruction for it, with any \
rule or fact that the cases teach. Reply with the new instruction alone."""

EDIT_ROWS = 8  # rows that a masked model reads for one edit
EDIT_WORDS = 12  # words that the masked model proposes for that edit
LONGER = 3  # tokens by which an edit may outgrow the instruction, unless `max_tokens` is given


def as_rewriter(given: Any) -> Model:
    if isinstance(given, str):
        given = HFModel(given, temperature=REWRITER_TEMPERATURE)
    return as_model(given).as_helper(REWRITE_TOKENS)


def failures(
    task: Task, prompt: Prompt, outputs: pd.DataFrame, train: pd.DataFrame
) -> pd.DataFrame:
    """A prompt's worst outputs, with all the columns of their rows.

    An output fails if it matches no reference and scores low on a reward other than prompt length.
    """
    names = [name for name, r in task.rewards.items() if not isinstance(r, PromptLength)]
    own = outputs[outputs["prompt"] == str(prompt)].sort_values("value", kind="stable")
    own = own.drop_duplicates("position").reset_index(drop=True)
    rows = train.iloc[own["position"]].reset_index(drop=True)
    own = own.combine_first(rows)
    is_short = own[names] < GOOD_ENOUGH
    answers = zip(own["output"], references_of(rows) or [[]] * len(own), strict=True)
    is_wrong = [output not in map(str.strip, each(right)) for output, right in answers]
    return own[is_short.any(axis=1) & np.array(is_wrong, bool)][:WORST]


def rewrite(
    rewriter: Model, task: Task, prompt: Prompt, failed: pd.DataFrame, seed: int
) -> list[str]:
    """New instructions, each written from a few failures, as in GEPA (Agrawal et al. 2025)."""
    rewriter = rewriter.beside(task.model)
    requests = []
    for number in range(seed, seed + REWRITES):
        rows = failed.sample(min(CASES, len(failed)), random_state=number).to_dict("records")
        for count in range(len(rows), 0, -1):  # as many as fit the rewriter's context
            request = Request(rewriter.escape(reflection(task, prompt, rows[:count])), seed=number)
            with suppress(ValueError):
                rewriter.check_length([request], ["a request"])
                requests.append(request)
                break
    replies = affordable_replies(current(), rewriter, requests) if requests else []
    if replies and all(reply.cut_off for reply in replies):
        warnings.warn("The rewriter's replies were cut off. Give it more tokens.", stacklevel=1)
    instructions = [instruction_in(reply.output) for reply in replies if not reply.cut_off]
    return list(dict.fromkeys(filter(None, instructions)))


def affordable_replies(ledger: Ledger, rewriter: Model, requests: list[Request]) -> list[Reply]:
    """As many replies as `REWRITER_MONEY` pays for. The rest of the money is for scoring them."""
    if ledger.limit == math.inf:
        return ledger.ask("rewriter", rewriter, requests)
    replies = []
    left = ledger.limit - ledger.used
    limit = ledger.used + REWRITER_MONEY * left
    with suppress(OutOfMoney), ledger.limited(limit, ledger.cap):
        for request in requests:
            replies += ledger.ask("rewriter", rewriter, [request])
    return replies


def reflection(task: Task, prompt: Prompt, rows: list[dict[Any, Any]]) -> str:
    """The request that shows the rewriter a prompt and some of its failures."""
    question = task.template.replace("{prompt}", "").strip()
    shown = [f"{fill_fields(question, e)}\nAnswer: {e['output']}" for e in prompt.examples]
    examples = ""
    if shown:
        examples = "\n\n".join(["These examples follow it, and will stay:", *shown]) + "\n"
    system = getattr(task.model, "system", None)
    if system:
        examples = f"This system message comes before it, and will stay:\n{system}\n\n{examples}"
    cases = []
    for number, row in enumerate(rows, 1):
        fields = {name: row[name] for name in ["input", *task.columns]}
        lines = [f"Case {number}", fill_fields(question, fields), f"Its output: {row['output']}"]
        if "reference" in row:
            lines.append(f"The right output: {row['reference']}")
        scores = ", ".join(f"{name} {row[name]:.2f}" for name in task.rewards)
        lines.append(f"Scores from 0 to 1: {scores}")
        if isinstance(row.get(FEEDBACK), str) and row[FEEDBACK]:
            lines.append(f"Feedback:\n{row[FEEDBACK]}")
        cases.append("\n".join(lines))
    return REQUEST.format(
        instruction=prompt.instruction, examples=examples, cases="\n\n".join(cases)
    )


def instruction_in(reply: str) -> str:
    """The instruction in a reply, without a preamble ("Here it is:"), quotes or a code fence."""
    text = re.sub(r"(?i)\A(sure|certainly|okay|here)\b[^\n]*:\s*\n", "", tidy_output(reply)).strip()
    wrapped = re.fullmatch(r'(?s)```\w*\n((?:(?!```).)*)```|"([^"]*)"', text)
    return (wrapped[1] or wrapped[2] or "").strip() if wrapped else text


def edit(
    task: Task,
    instruction: str,
    rows: pd.DataFrame,
    words: dict[str, str],
    most_tokens: int,
    seed: int,
) -> list[str]:
    """Variants of `instruction` with one word replaced or inserted by the task's masked model.

    The model reads each row with its label's word as the answer, and a mask in the instruction.
    """
    model = task.local_model
    assert model is not None
    rng = np.random.default_rng(seed)
    tokenizer = model.tokenizer()
    old = instruction.split()
    may_grow = len(model.bare_tokens([f" {instruction}"])[0]) < most_tokens
    replaced = 0 if not old or (may_grow and rng.random() < 0.5) else 1
    place = int(rng.integers(len(old) + 1 - replaced))

    def with_word(word: str, escape: Any = str) -> str:
        return " ".join([*map(escape, old[:place]), word, *map(escape, old[place + replaced :])])

    template = task.template.replace(tokenizer.mask_token, MASK).replace(MASK, "{ answer}")
    requests = []
    for row in rows.to_dict("records"):
        fields = {name: row[name] for name in ["input", *task.columns]}
        fields[" answer"] = words[row["reference"].strip()].strip()
        pieces = [fill_fields(piece, fields, model.escape) for piece in template.split("{prompt}")]
        requests.append(Request(with_word(MASK, model.escape).join(pieces)))
    allowed = whole_words(tokenizer)
    logs = model.classifier().at_masks(model.prefixes(requests), allowed).mean(0).numpy(force=True)
    drawn = np.argsort(-(logs + rng.gumbel(size=len(logs))))[:EDIT_WORDS]
    return [with_word(tokenizer.decode([allowed[place]]).strip()) for place in drawn]
