"""How a result shows itself in a notebook: a line, its front, and a plot."""

import base64
import io
from typing import TYPE_CHECKING

from morl_lib.show.figures import overview
from morl_lib.show.text import Table, quote

if TYPE_CHECKING:
    from morl_lib.store.runs import Result

ENDINGS = {"interrupted": " It was interrupted.", "error": " It stopped on an error."}


def summary(result: "Result") -> str:
    front = result.front.rename(lambda position: position + 1)
    caption = (
        f"Best prompt: {quote(result.best_prompt)}, from {result.samples_used:,} outputs in "
        f"{result.seconds / 60:.1f} minutes.{ENDINGS.get(result.stop_reason, '')}"
    )
    caption += " It is not known to meet the floors." * (not result.floors_met)
    caption += " Nothing was validated." if front.empty else " The front, on validation inputs:"
    rows = front.assign(prompt=front["prompt"].map(quote)).reset_index(names="#")

    image = io.BytesIO()
    overview(result.history, front[list(result.params["rewards"])]).savefig(image, dpi=100)
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    table = Table(rows, caption, decimals=3)._repr_html_()
    return f'{table}<img alt="The product during the run, and the front" src="{source}">'
