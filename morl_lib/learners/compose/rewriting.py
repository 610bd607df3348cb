"""New instructions, written by a model from the cases that a prompt fails (Agrawal et al. 2025)."""

from typing import Any

import pandas as pd

from morl_lib.models.hf import HFModel
from morl_lib.models.protocol import Model, as_model

REWRITES = 4  # in one round
CASES = 3  # shown for each
SHOWN = 300  # characters of each text
REQUEST = """\
An assistant was given this instruction:
{instruction}

It did badly on these cases:

{cases}

Write a better instruction for the same task, in one sentence. Reply with the instruction alone."""


def as_rewriter(given: Any) -> Model:
    return (
        HFModel(given, temperature=0.7, max_new_tokens=60)
        if isinstance(given, str)
        else as_model(given)
    )


def rewrite(
    rewriter: Model, instruction: str, failures: pd.DataFrame, names: list[str], seed: int
) -> list[str]:
    """Each is written from a few of the `failures`, with their rewards."""
    requests = []
    for number in range(REWRITES):
        rows = failures.sample(min(CASES, len(failures)), random_state=seed + number)
        cases = "\n\n".join(case(row, names) for row in rows.to_dict("records"))
        requests.append(REQUEST.format(instruction=instruction, cases=cases))
    seeds = [seed + number for number in range(REWRITES)]
    replies = rewriter.reply(requests, requests, seeds, None)["output"]
    return list(dict.fromkeys(filter(None, map(instruction_in, replies))))


def case(row: dict[Any, Any], names: list[str]) -> str:
    lines = [f"Input: {row['input'][:SHOWN]}", f"Its output: {row['output'][:SHOWN]}"]
    if "reference" in row:
        lines.append(f"The right output: {row['reference'][:SHOWN]}")
    scores = ", ".join(f"{name} {row[name]:.2f}" for name in names)
    return "\n".join([*lines, f"Scores from 0 to 1: {scores}"])


def instruction_in(reply: str) -> str:
    """Its first paragraph, after any line such as "Here it is:", and out of any quotes."""
    paragraphs = [text.strip() for text in reply.split("\n\n") if text.strip()] or [""]
    text = paragraphs[1] if len(paragraphs) > 1 and paragraphs[0].endswith(":") else paragraphs[0]
    return text[1:-1] if text.count('"') == 2 and text[0] == text[-1] == '"' else text
