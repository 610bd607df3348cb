"""A project is a folder with `notebooks` and `params`: the checkout, or a copy from `morl init`."""

import itertools
import re
import shutil
from pathlib import Path

from morl_lib.runs.saving.storage import as_path, read_json

PACKAGE = Path(__file__).parents[1]
PUBLISHED = "outputs/published"
# What `morl init` copies. pyproject.toml puts the same files in the wheel.
CODE = ["notebooks/[!.]*.*", "params/[!.]*.*"]
READING = ["docs/*.md", f"{PUBLISHED}/pool/[!.]*.*", f"{PUBLISHED}/confirmation/[!.]*.*"]
READING += [f"{PUBLISHED}/{name}.png" for name in ("front", "h100/figure5")]
LINK = re.compile(r"!?\[([^\[\]]+)\]\((?!https?:)([^)#\s]+)[^)\s]*\)")  # its text, and its file
REPORT_NOTEBOOKS = ["02_evaluate", "03_pairwise_plots", "04_prompt_tables"]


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


def own_project() -> Path:
    """The package's own notebooks, params and manual: in the wheel, or else in the checkout."""
    return PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parent


def init(folder: str | Path, upgrade: bool = False) -> list[Path]:
    """Copy the notebooks, params and manual into `folder`, and return any backups that it made.

    It replaces nothing, except with `upgrade`: then notebooks 02 to 04, after backing them up.
    """
    project = as_path(folder)
    code = copies_in(project, CODE)
    existing = filter(Path.exists, code)
    differing = [copy for copy in existing if copy.read_bytes() != code[copy].read_bytes()]
    if differing and not upgrade:
        raise FileExistsError(
            f"{differing[0]} has been changed, or is from another version. Choose another folder, "
            "or pass --upgrade, which replaces notebooks 02 to 04 and keeps the other files."
        )
    backups = [back_up(copy) for copy in differing if copy.stem in REPORT_NOTEBOOKS]
    copies = code | copies_in(project, READING)
    copies[project / "README.md"] = Path(__file__).with_name("new_project.md")
    new = [copy for copy in copies if not copy.exists()]
    for copy in new:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(copies[copy], copy)
    for page in [copy for copy in new if copy.suffix == ".md"]:
        unlink_missing_files(page)
    return backups


def copies_in(project: Path, patterns: list[str]) -> dict[Path, Path]:
    """The package's files that match, by their places in a new project."""
    source = own_project()
    files = (file for pattern in patterns for file in source.glob(pattern))
    return {project / file.relative_to(source): file for file in files}


def unlink_missing_files(page: Path) -> None:
    """A link to a file that only the repository has becomes plain text."""
    text = page.read_text(encoding="utf-8")
    text = LINK.sub(lambda link: link[0] if (page.parent / link[2]).exists() else link[1], text)
    page.write_text(text, encoding="utf-8")


def back_up(file: Path) -> Path:
    """Move a file to the first folder `backup-<number>` beside it that lacks one of its name."""
    places = (file.parent / f"backup-{number}" / file.name for number in itertools.count(1))
    backup = next(place for place in places if not place.exists())
    backup.parent.mkdir(exist_ok=True)
    return file.rename(backup)


def code_cells(notebook: Path) -> list[str]:
    cells = read_json(notebook)["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def check_notebooks(folder: Path) -> None:
    """Raise unless a folder has notebooks 02 to 04 in a form that this version can run."""
    for path in (folder / f"{name}.ipynb" for name in REPORT_NOTEBOOKS):
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. `morl init --upgrade` adds it.")
        if not any("ReportPart" in cell for cell in code_cells(path)):
            raise ValueError(
                f"{path} is from version 0.2 or earlier, which kept its tables and figures in the "
                f"library. Run `morl init --upgrade {folder.parent}`: it replaces notebooks 02 to "
                "04, and keeps yours as backups."
            )
