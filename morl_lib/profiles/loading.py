"""A params file and its overrides, as plain values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from morl_lib.base.settings import check_choice
from morl_lib.base.storage import as_path
from morl_lib.profiles.project import find_project


class Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last."""

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    fault = f"the key {key.value!r} of line {lines[key.value]} comes again"
                    raise yaml.MarkedYAMLError(problem=fault, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node


def profile_path(profile: str | Path) -> Path:
    path = as_path(str(profile))
    if path.is_file():
        return path.resolve()
    known = {file.stem: file for file in sorted((find_project() / "params").glob("*.yaml"))}
    check_choice("profile or file", str(profile), known)
    return known[str(profile)]


def read_params(path: Path, overrides: Sequence[str] | str) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.load(file, Loader)
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold `name: value` lines, like params/quick.yaml.")
        anchored: dict[str, Any] = anchor({"name": path.stem} | values, path.parent)
        for override in [overrides] if isinstance(overrides, str) else overrides:
            apply(override, anchored)
    except yaml.YAMLError as error:
        raise ValueError(f"Cannot read the parameters as YAML: {error}") from None
    return anchored


def anchor(value: Any, folder: Path, key: str = "") -> Any:
    """A copy in which model folders that start with `./` or `../` are relative to `folder`."""
    if isinstance(value, dict):
        return {name: anchor(item, folder, name) for name, item in value.items()}
    if isinstance(value, list):
        return [anchor(item, folder) for item in value]
    names_model = key in ("name", "model", "transfer_model", "policy", "tokenizer", "rewriter")
    if names_model and str(value).startswith(("./", "../")):
        return str((folder / value).resolve())
    return value


def apply(override: str, values: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise ValueError(f"An override looks like sql.replay=0, not {override!r}.")
    *parents, last = key.strip().split(".")
    for above, parent in zip(["", *parents], parents, strict=False):
        if above in ("tasks", "rewards"):
            check_choice(f"name in {above}", parent, values)
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise ValueError(f"Cannot set {key}: {parent} has no parts. Set it as a whole.")
    values[last] = yaml.load(text, Loader)
