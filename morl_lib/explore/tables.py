"""What the panel writes, on the scales of a study's report."""

import html
from collections.abc import Callable

import pandas as pd

from morl_lib.show.text import NO_MATHS, Table, quote
from morl_lib.task import TEXT_COLUMNS


def scale(name: str) -> int:
    return 1000 if name == "product" else 100


def scaled(scores: pd.DataFrame) -> pd.DataFrame:
    return scores * list(map(scale, scores.columns))


def outputs_table(
    outputs: pd.DataFrame, names: list[str], label: Callable[[str], str], most: int | None = None
) -> str:
    """All the outputs, or the first one for each of `most` inputs, under the means of all."""
    scores = scaled(outputs.filter(names)).rename(columns=label)
    prompts, inputs = outputs["prompt"].unique(), outputs["row"].nunique()
    about = quote(prompts[0]) if len(prompts) == 1 else "A prompt for each input"
    means = ", ".join(f"{name} {mean:.1f}" for name, mean in scores.mean().items())
    caption = f"{about}, over {len(outputs)} outputs{': ' if means else ''}{means}."
    texts = outputs.filter(TEXT_COLUMNS if len(prompts) == 1 else ["prompt", *TEXT_COLUMNS])
    rows = pd.concat([texts.map(quote), scores], axis=1)
    if most:
        rows = rows[~outputs["row"].duplicated().to_numpy()][:most]
    if len(rows) < len(outputs):
        caption += f" Here is the first output for {len(rows)} of {inputs} inputs."
    return Table(rows, caption)._repr_html_()


def note(text: str) -> str:
    return f'<p class="{NO_MATHS}" style="line-height: 1.4"><i>{html.escape(text)}</i></p>'
