"""Exports a prompt as JSON, or as Python code that reproduces the outputs that its run scored."""

import inspect
import json
import pprint
import re
from pathlib import Path
from typing import Any

import jinja2

import morl_lib.engine.text
from morl_lib.engine.pretrained import locate
from morl_lib.engine.stops import stop_for
from morl_lib.lm import TAG_TOKENS, THOUGHT_TAGS, THOUGHT_TOKENS
from morl_lib.optimizer import nearest
from morl_lib.optimizer.endpoint import OPENAI, Endpoint
from morl_lib.optimizer.responses import LEAST_LIMIT, ROLE
from morl_lib.runs import layout
from morl_lib.runs.hf import HFModel
from morl_lib.runs.layout import MASK


def as_json(parts: dict[str, Any], pool: list[Any], params: dict[str, Any]) -> str:
    """The prompt's messages. The last is the user's, with `{input}` still to be filled in."""
    if parts["nearest"] or parts["words"] or parts["layout"] == "raw":
        what = "nearest examples" if pool else "label words" if parts["words"] else "plain text"
        note = f"This prompt uses {what}, which messages alone cannot hold. A .py export runs it."
        content: Any = {"note": note, "template": params["template"], **parts, "pool": pool}
    else:
        blanks = {name: f"{{{name}}}" for name in ["input", *params["columns"]]}
        turns = layout.conversation(parts, params["template"], list(parts["examples"]), blanks)
        content = layout.as_messages(turns, params["model"].get("system"))
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def as_code(text: str, parts: dict[str, Any], pool: list[Any], params: dict[str, Any]) -> str:
    """Code for transformers or `openai`. If the model is a function, it only fills the template."""
    saved = params["model"]
    local = HFModel(**saved) if "name" in saved and "kind" not in saved else None
    place, revision = locate(local.pinned()) if local else ("", None)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("morl_lib.optimizer", "."),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = ascii  # escapes invisible characters, so editors keep them
    environment.filters["block"] = lambda value: ascii_only(pprint.pformat(value, sort_dicts=False))
    environment.filters["variable"] = lambda name: re.sub(r"\W", "_", name).upper()
    code = environment.get_template("export.py.jinja").render(
        parts=parts | {"examples": list(parts["examples"])},
        text=str(text),
        pool=pool,
        template=params["template"],
        kept=params["stop"] and stop_for(params["stop"], params["template"]).kept,
        columns=params["columns"],
        needed=layout.named_in(params["template"], params["columns"]),
        model=local,
        hosted=Endpoint(**saved) if saved.get("kind") == "endpoint" else None,
        name=str(Path(place).resolve()) if Path(place).is_dir() else place,
        revision=revision,
        precision="bfloat16" if params.get("precision") == "bfloat16" else "float32",
        openai_address=OPENAI,
        least_limit=LEAST_LIMIT,
        role_error=ROLE.pattern,
        mask=MASK,
        thought_tags=THOUGHT_TAGS,
        thought_tokens=THOUGHT_TOKENS,
        tag_tokens=TAG_TOKENS,
    )
    return code + "".join(f"\n\n{source}" for source in helpers_of(code))


def ascii_only(literal: str) -> str:
    return literal.encode("ascii", "backslashreplace").decode()


def helpers_of(code: str) -> list[str]:
    """The source of each function of ours that the code calls, directly or not."""
    modules = (morl_lib.engine.text, layout, nearest)
    functions = (pair for each in modules for pair in inspect.getmembers(each, inspect.isfunction))
    waiting = {name: inspect.getsource(function) for name, function in functions}
    sources = [code]
    for source in sources:
        sources += [waiting.pop(name) for name in list(waiting) if f"{name}(" in source]
    return sources[1:]
