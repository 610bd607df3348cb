"""Store the copies of the notebooks that nbval checks, since it cannot pass parameters."""

from pathlib import Path

import nbformat
import papermill

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "tests" / "notebooks"
COPIES = {  # in the order in which nbval runs them
    "00_prepare": {},
    "01_train": {"method": "mgda"},
    "02_evaluate": {},
    "03_pairwise_plots": {},
    "04_prompt_tables": {},
}
COPIES = {name: {"profile": "tiny", **parameters} for name, parameters in COPIES.items()}
# The tiny study has one run, so a study of several methods and seeds is drawn too.
COPIES["03_pairwise_plots_published"] = {"overrides": ["name=never-run"]}
COPIES["05_explore"] = {"out": "../../outputs/tiny/style"}
COPIES["06_your_own_task"] = {
    "model": "../../outputs/tiny-models/seq2seq",
    "classifier": "../../outputs/tiny-models/sentiment",
    "precision": "float32",
    "max_samples": 120,
    "out": "../../outputs/tiny/own",
}
COPIES["07_compare_methods"] = {"pool": "../pool", "seeds": 4, "steps": 100}  # of the tiny study
COPIES["08_classification"] = {
    "model": "../../outputs/tiny-models/masked",
    "precision": "float32",
    "max_samples": 600,
    "given_words": {"negative": "you", "positive": "the"},
    "out": "../../outputs/tiny/classifier",
}


def executed(source, parameters, folder, metadata):
    """A notebook run in `folder`, with no times or random ids, and only that `metadata`."""
    notebook = papermill.execute_notebook(source, None, parameters, cwd=folder)
    notebook.metadata = {name: notebook.metadata[name] for name in metadata}
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata = {"tags": cell.metadata.get("tags", [])}
        cell.source = cell.source.rstrip()  # as ruff would
    return notebook


def store(name, parameters):
    source = ROOT / "notebooks" / f"{name.removesuffix('_published')}.ipynb"
    notebook = executed(source, parameters, FOLDER, ["kernelspec"])  # as under nbval
    # Keep only what nbval compares, so that a copy changes only when a result does.
    for cell in notebook.cells:
        if "nbval-ignore-output" in cell.metadata["tags"]:
            cell.outputs = []
        for output in cell.get("outputs", []):
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = ""
    nbformat.write(notebook, FOLDER / f"{name}.ipynb")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, parameters in COPIES.items():
        store(name, parameters)
