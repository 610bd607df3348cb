"""Run notebooks on the published study or the samples, and store them in outputs/published.

Name them by their numbers, as in `python tests/publish_notebooks.py 02 07`.
"""

import base64
import os
import re
import sys

import nbformat
from store_notebooks import ROOT, executed

PUBLISHED = ROOT / "outputs" / "published"
PARAMETERS = {
    "02": {"out": ".", "rebuild": True},
    "03": {"out": "."},
    "04": {"out": "."},
    "05": {"out": "."},
    "07": {"save": True},
}
WIDGET = "application/vnd.jupyter.widget-view+json"


def moved_link(link):
    """A link from `notebooks/`, as it must read from here."""
    return f"]({os.path.relpath(ROOT / 'notebooks' / link[1], PUBLISHED)}"


def kept_outputs(outputs):
    """Without progress bars, or the file that a warning names."""
    for output in outputs:
        if output.get("name") == "stderr":
            output.text = "".join(re.findall(r"UserWarning: .*\n", output.text))
        output.get("data", {}).pop(WIDGET, None)
        is_bar = "%|" in output.get("data", {}).get("text/plain", "")
        if output.get("text") != "" and not is_bar:
            yield output


def publish(number):
    [source] = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    metadata = ["kernelspec", "language_info"]
    notebook = executed(source, PARAMETERS.get(number, {}), PUBLISHED, metadata)
    for cell in notebook.cells:
        cell.source = re.sub(r"\]\((\.\./[^)#]*)", moved_link, cell.source)
        if "outputs" in cell:
            cell.outputs = list(kept_outputs(cell.outputs))
        if number == "06" and "result.plot(" in cell.source:  # the manual shows this figure
            image = base64.b64decode(cell.outputs[-1].data["image/png"])
            (PUBLISHED / "front.png").write_bytes(image)
    nbformat.write(notebook, PUBLISHED / source.name)


if __name__ == "__main__":
    for number in sys.argv[1:]:
        publish(number)
