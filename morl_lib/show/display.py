"""How a result shows itself in a notebook: a line, its front, and a plot."""

import base64
import io

import pandas as pd

from morl_lib.show.figures import overview
from morl_lib.show.text import Table, brief


def summary(caption: str, history: pd.DataFrame, front: pd.DataFrame, names: list[str]) -> str:
    front = front.rename(lambda position: position + 1)
    caption += " Nothing was validated." if front.empty else " The front, on validation inputs:"
    rows = front.assign(prompt=front["prompt"].map(brief))
    rows.insert(0, "#", front.index, allow_duplicates=True)

    image = io.BytesIO()
    overview(history, front[names]).savefig(image, dpi=100)
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    table = Table(rows, caption, decimals=3)._repr_html_()
    return f'{table}<img alt="The product during the run, and the front" src="{source}">'
