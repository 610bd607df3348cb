"""Signs that a prompt games its rewards, or that the model ignores it."""

import re

import pandas as pd

from morl_lib.rewards.guards import echoes, keeps, stock_openings

FAULTS = ["blank", "copy", "repeats", "same"]
SIGNS = [*FAULTS, "keeps", "echo", "opening"]


def signs(outputs: pd.DataFrame) -> pd.DataFrame:
    """For one prompt's outputs: the `faults`, and three more that a reference can excuse.

    An output `keeps` every word of its input, is an `echo` of the prompt, or has the commonest
    `opening` word among those that the inputs lack.
    """
    references = outputs.get("reference", [""] * len(outputs))
    rows = list(
        zip(outputs["prompt"], outputs["input"], references, outputs["output"], strict=True)
    )
    return faults(outputs).assign(
        keeps=[keeps(output, text) and not keeps(right, text) for _, text, right, output in rows],
        echo=[echoes(output, prompt, [text, right]) for prompt, text, right, output in rows],
        opening=stock_openings(outputs),
    )


def letters(text: str) -> str:
    """What two copies of a sentence share, whatever their case, spacing and punctuation."""
    return re.sub(r"\W", "", text.lower())


def faults(test: pd.DataFrame) -> pd.DataFrame:
    """All ignore case, spacing and punctuation."""
    inputs, outputs = test["input"].map(letters), test["output"].map(letters)
    written = outputs != ""
    return pd.DataFrame(
        {
            "blank": ~written,
            "copy": written & (outputs == inputs),
            "repeats": test["output"].map(repeats) & ~test["input"].map(repeats),
            "same": written & (inputs.groupby(outputs).transform("nunique") > 1),
        }
    )


def repeats(text: str) -> bool:
    """Whether a word comes three times running, or a run of three words comes twice."""
    words = re.findall(r"\w+", text.lower())
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(runs)) < len(runs) or any(len(set(run)) == 1 for run in runs)
