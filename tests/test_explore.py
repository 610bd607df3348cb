import html
import re
import shutil
from types import SimpleNamespace

import pytest
from conftest import ROOT
from toys import INPUTS, echo, share_of

from morl_lib import HFModel, Search, optimize, rewards
from morl_lib.explore import Explorer

RIVALS = {"you": share_of("you"), "the": share_of("the")}
STARTS = ["you you you you you", "the the the the the", "you you the the the", " <b>$you$"]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    learner = Search(tokenizer=tiny("causal"), candidates=16, scouts=0, finalists=1)
    options = {"learner": learner, "starting_prompts": STARTS, "max_samples": 100}
    optimize(INPUTS, model=echo, rewards=RIVALS, **options, out=folder / "a")
    built_in = {"short": rewards.length(3), "you": RIVALS["you"]}
    optimize(INPUTS, model=tiny("causal"), rewards=built_in, **options, out=folder / "b")
    return folder


def chosen(explorer):
    return explorer.means.index[0][1]


def test_weights_and_floors_change_the_choice_and_no_model_loads(folder, monkeypatch):
    monkeypatch.setattr(HFModel, "load", pytest.fail)
    explorer = Explorer(folder)
    assert list(explorer.tasks.values()) == [["a"], ["b"]]
    assert explorer.means["product"].iloc[0] == pytest.approx(0.4 * 0.6)
    explorer.weights["the"].value = 0
    assert chosen(explorer) == STARTS[0] == explorer.prompt.value
    explorer.floors["the"].value = 0.9
    assert chosen(explorer) == STARTS[1]
    assert f"Chosen: “{STARTS[1]}”" in explorer.chosen.value
    explorer.floors["you"].value = 0.9
    assert "No prompt meets the floors" in explorer.chosen.value
    explorer.task.index = 1
    assert list(explorer.weights) == ["short", "you"]


def test_a_click_selects_a_point_and_shows_its_outputs_as_text(folder):
    explorer = Explorer(folder / "a")
    explorer.scatter.figure.draw_without_rendering()
    x, y = explorer.scatter.axis.transData.transform((0, 1))
    explorer.scatter.click(SimpleNamespace(x=x + 3, y=y))
    assert f"{STARTS[1]} input" in explorer.reading.value
    explorer.point.index = explorer.means.index.get_level_values(1).get_loc(STARTS[3])
    assert explorer.prompt.value == STARTS[3]
    assert "&lt;b&gt;$you$ input" in explorer.reading.value


def test_a_typed_prompt_is_tried_with_what_can_be_rebuilt(folder):
    explorer = Explorer(folder / "b")
    explorer.prompt.value = "for me"
    explorer.weights["short"].value = 2
    explorer.button.click()
    assert re.search(r"“for me”, over \d+ outputs: short 0\.", explorer.outcome.value)
    assert "you&#x27;] need" in explorer.outcome.value


def test_functions_and_missing_texts_are_asked_for(folder, tmp_path):
    shutil.copytree(folder / "a", tmp_path / "run", ignore=shutil.ignore_patterns("texts.*"))
    explorer = Explorer(tmp_path)
    assert "has no texts" in explorer.reading.value
    explorer.button.click()
    assert "type some inputs" in explorer.outcome.value
    explorer.inputs.value = "the end"
    explorer.button.click()
    assert "model was a function" in explorer.outcome.value

    explorer = Explorer(tmp_path, model=echo, rewards=RIVALS)
    explorer.prompt.value, explorer.inputs.value = "you you", "the end"
    explorer.button.click()
    assert "you 0.40, the 0.20" in explorer.outcome.value


def test_a_run_that_validated_nothing_can_still_be_tried(tiny, tmp_path):
    def interrupt(history):
        raise KeyboardInterrupt

    options = {"learner": Search(tokenizer=tiny("causal")), "callback": interrupt, "out": tmp_path}
    with pytest.warns(UserWarning, match="Interrupted"):
        result = optimize(INPUTS, model=echo, rewards=RIVALS, **options)
    explorer = Explorer(tmp_path, model=echo, rewards=RIVALS)
    explorer.button.click()
    assert "before they validated" in explorer.chosen.value
    assert f"“{result.best_prompt}”, over" in html.unescape(explorer.outcome.value)


def test_a_folder_without_runs_says_how_to_make_one(tmp_path):
    with pytest.raises(FileNotFoundError, match="morl study"):
        Explorer(tmp_path)


def test_runs_are_grouped_by_the_options_that_they_set():
    """Seed 0 of the searches does not list two model options that the others leave unset."""
    tasks = Explorer(ROOT / "outputs/published/translation").tasks
    assert [len(runs) for runs in tasks.values()] == [3, 12]
