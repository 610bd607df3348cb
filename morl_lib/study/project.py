"""A project is a folder with `notebooks` and `params`: the checkout, or a copy from `morl init`."""

import shutil
from pathlib import Path

from morl_lib.runs.saving.storage import as_path

PACKAGE = Path(__file__).parents[1]
PARTS = ["notebooks", "params", "docs"]


def find_project(params_file: str | Path = "") -> Path:
    """The project around `params_file`, or around the working directory, or this package's."""
    near = as_path(str(params_file)).resolve()
    here = Path.cwd()
    around = near.parents if near.is_file() else []
    for root in (*around, here, *here.parents, PACKAGE.parent):
        if (root / "notebooks" / "01_train.ipynb").is_file() and (root / "params").is_dir():
            return root
    raise FileNotFoundError(
        "There are no `notebooks` and `params` folders here. Make them with `morl init .`."
    )


def init(folder: str | Path) -> None:
    """Copy the notebooks, params and manual into `folder`. It overwrites nothing."""
    source = PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parent
    files = [file for part in PARTS for file in (source / part).glob("[!.]*.*")]
    files.remove(source / "params" / "tiny.yaml")  # only the tests have its models
    copies = {as_path(folder) / file.relative_to(source): file for file in files}
    for copy, file in copies.items():
        is_needed = file.parent.name != "docs"
        if is_needed and copy.exists() and copy.read_bytes() != file.read_bytes():
            raise FileExistsError(f"{copy} has been changed. Move it, or choose another folder.")
    for copy, file in copies.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
