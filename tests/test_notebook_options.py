"""Notebook 06 on files and settings of a user's, and where a notebook's `out` lands."""

from pathlib import Path

import pandas as pd
import pytest
from conftest import run_script

from morl_lib.study.notebook import located

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODEL = "HFModel(model, temperature=0, chat=False, precision=precision)"


def needs_an_example(texts):
    """Right, unless the prompt has no example."""
    return [text.split()[-2].upper() if text.count("Shout:") > 1 else "" for text in texts]


def run_06(folder, answerable=80, **parameters):
    words = [f"word{number}" for number in range(80)]
    shouts = [word.upper() if n < answerable else f"other {n}" for n, word in enumerate(words)]
    table = pd.DataFrame({"word": words, "shout": shouts, "plan": "basic"})
    table.to_csv(folder / "words.csv", index=False)
    given = {"data": str(folder / "words.csv"), "input_column": "word", "reference_column": "shout"}
    given |= {"instruction": "Shout.", "max_samples": 300, "out": str(folder / "run")}
    source = (Path(__file__).parents[1] / "notebooks/06_your_own_task.py").read_text("utf-8")
    cells = source[: source.index("# ## Take it with you")]  # a function cannot be exported
    model = f"__import__({__name__!r}).needs_an_example"
    return run_script(
        "06_your_own_task", (source, cells.replace(MODEL, model)), **given | parameters
    )


def test_it_takes_the_cheapest_prompt_that_is_as_good_as_the_best(tmp_path):
    names = run_06(tmp_path)
    assert names["template"] == "{prompt}\nWord: {input}\nShout:"
    scores = names["result"].validated.set_index("prompt")
    assert scores["right"].min() == 0
    assert scores["right"][names["prompt"]] == 1
    assert scores["tokens"][names["prompt"]] == scores["tokens"][scores["right"] == 1].min()


def test_other_settings_replace_a_run_only_with_overwrite(tmp_path):
    run_06(tmp_path)
    template = "{prompt}\n{input}\nShout:"
    with pytest.raises(FileExistsError, match="overwrite"):
        run_06(tmp_path, template=template)
    assert (
        run_06(tmp_path, template=template, overwrite=True)["result"].params["template"] == template
    )


def test_a_new_folder_goes_where_the_explorer_looks(tmp_path, monkeypatch):
    (tmp_path / "notebooks/older").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "notebooks")
    assert located("mine") == located("outputs/mine") == tmp_path / "outputs/mine"
    assert located("../outputs/mine").resolve() == tmp_path / "outputs/mine"
    assert located("older") == Path("older")
    monkeypatch.chdir(tmp_path)  # as from a terminal
    assert located("mine") == Path("mine")


def test_a_low_score_is_not_taken_for_as_good_as_none(tmp_path):
    """With one right row, the standard error is as large as the mean."""
    names = run_06(tmp_path, answerable=6)
    scores = names["result"].validated.set_index("prompt")
    assert scores["right"].max() == pytest.approx(scores["right_se"].max())
    assert scores["right"][names["prompt"]] == scores["right"].max() > 0


def test_the_instruction_is_kept_if_nothing_scores(tmp_path):
    assert run_06(tmp_path, answerable=0)["prompt"] == "Shout."


def test_a_template_may_name_another_column(tmp_path):
    names = run_06(tmp_path, template="{prompt}\nPlan: {plan}\n{input}\nShout:")
    assert "Plan: basic" in names["prompt"]
