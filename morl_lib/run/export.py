"""A prompt as plain transformers code, which samples just as its run did."""

from pathlib import Path
from typing import Any

import jinja2

from morl_lib.models.hf import CHAT_OPTIONS, MASK, STOPS, HFModel
from morl_lib.models.pretrained import locate


def as_code(prompt: str, params: dict[str, Any]) -> str:
    """For a run's `params`. If its model was a function, the code only fills the template."""
    model = HFModel(**params["model"]) if "name" in params["model"] else None
    place, revision = locate(model.pinned()) if model else ("", None)
    loader = jinja2.PackageLoader("morl_lib.run", ".")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["literal"] = ascii  # an editor cannot spoil it, and nothing in it hides
    return environment.get_template("export.py.jinja").render(
        prompt=prompt,
        template=params["template"],
        stop=params["stop"] and STOPS[params["stop"]].pattern,
        model=model,
        name=str(Path(place).resolve()) if Path(place).is_dir() else place,
        revision=revision,
        columns=params.get("columns", []),
        mask=MASK,
        chat_options=CHAT_OPTIONS,
    )
