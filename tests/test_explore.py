import html
import json
import re
import shutil
from types import SimpleNamespace

import pytest
from conftest import ROOT
from test_front import trade_off
from toys import INPUTS, echo, share_of

from morl_lib import Compose, HFModel, Search, load_run, optimize, rewards
from morl_lib.study import Study
from morl_lib.study.explorer import Explorer
from morl_lib.study.explorer.trial import rebuilt
from morl_lib.study.profile import load_profile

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


def drawn(explorer, name):
    [line] = [
        line for line in explorer.scatter.axis.lines if name in (line.get_gid(), line.get_label())
    ]
    return line.get_xydata()


def chosen(explorer):
    return explorer.means.index[0][1]


def test_weights_and_floors_change_the_choice_and_no_model_loads(folder, monkeypatch):
    monkeypatch.setattr(HFModel, "load", pytest.fail)
    explorer = Explorer(folder)
    assert list(explorer.tasks.values()) == [["a"], ["b"]]
    assert explorer.means["product"].iloc[0] == pytest.approx(0.4 * 0.6)
    explorer.weights["the"].value = 0
    assert chosen(explorer) == STARTS[0] == explorer.form.prompt.value
    explorer.floors["the"].value = 90
    assert chosen(explorer) == STARTS[1]
    assert f"Chosen: “{STARTS[1]}”" in explorer.chosen.value
    explorer.floors["you"].value = 90
    assert "No prompt meets the floors" in explorer.chosen.value
    explorer.task.index = 1
    assert list(explorer.weights) == ["short", "you"]


def test_the_panel_chooses_as_the_result_does(tmp_path):
    result = trade_off(tmp_path, floors={"a": 0.7})
    explorer = Explorer(tmp_path)
    assert explorer.floors["a"].value == 70
    assert chosen(explorer) == result.choose() == "a"
    explorer.floors["a"].value = 0
    assert chosen(explorer) == result.choose(floors={}) == "even"
    for weight, best in {0.1: "b", 4: "a"}.items():
        explorer.weights["a"].value = weight
        assert chosen(explorer) == result.choose(floors={}, weights={"a": weight}) == best
        assert explorer.means["product"].max() == pytest.approx(0.6)


def test_the_floors_follow_the_chosen_runs_until_they_are_moved(tmp_path):
    trade_off(tmp_path / "free")
    trade_off(tmp_path / "held", floors={"a": 0.7, "b": 0.1})
    explorer = Explorer(tmp_path)
    explorer.floors["b"].value = 20
    assert explorer.floors["a"].value == 0
    explorer.runs.value = ["held"]
    assert [each.value for each in explorer.floors.values()] == [70, 20]
    assert chosen(explorer) == "a"


def test_the_selected_prompt_is_exported_and_an_edit_can_be_brought_back(folder, tmp_path):
    explorer = Explorer(folder / "a")
    explorer.form.prompt.value = "my edit"
    explorer.weights["the"].value = 0
    assert chosen(explorer) == STARTS[0]
    path = tmp_path / "prompt.json"
    assert explorer.export(path) == path
    assert json.loads(path.read_text())[-1]["content"] == f"{STARTS[0]} {{input}}"
    explorer.point.index = 1
    explorer.form.restore.click()
    assert "my edit {input}" in explorer.export(path).read_text()


def test_no_weights_choose_nothing(folder):
    explorer = Explorer(folder / "a")
    explorer.weights["the"].value = 0
    explorer.weights["you"].value = 0
    assert "Raise a weight" in explorer.chosen.value
    assert explorer.means["product"].max() < 1
    assert "chosen" not in explorer.scatter.axis.get_legend_handles_labels()[1]


def test_after_the_choice_prompts_go_by_their_scores_and_not_by_their_cost(tmp_path):
    """The empty prompt scores 0, and is on the front only because it is the cheapest."""
    starts = ["you you", "you the the the", "you the the the the the the"]
    task = {"model": echo, "rewards": {"you": share_of("you")}, "template": "{prompt}\n{input}"}
    inputs = [f"note {number}" for number in range(16)]
    options = {"learner": lambda trials: [""], "starting_prompts": starts, "max_samples": 400}
    result = optimize(inputs, **task, **options, out=tmp_path)
    assert list(result.front["prompt"]) == [starts[0], ""]
    assert [prompt for _, prompt in Explorer(tmp_path).means.index] == [*starts, ""]


def test_the_box_grows_with_its_prompt(folder):
    box = Explorer(folder / "a").form.prompt
    box.value = "\n".join("abcdefghij")
    assert box.rows >= 10


def test_a_studys_task_says_what_its_labels_mean():
    explorer = Explorer(ROOT / "outputs/published/few-shot")
    assert "0 (negative) or 1 (positive)" in explorer.about.value
    explorer.task.value = "trec-13"
    assert "5 (a number)" in explorer.about.value


@pytest.fixture(scope="module")
def composed(tiny, tmp_path_factory):
    """A run whose prompts have examples, with a model that repeats the last of them."""
    rows = [
        {"input": f"{word} {i}", "reference": word} for word in ("cat", "dog") for i in range(40)
    ]
    folder = tmp_path_factory.mktemp("composed")
    task = {"model": last_answer, "rewards": {"right": rewards.exact()}}
    task["template"] = "{prompt}\n{input} ="
    learner = Compose(nearest=True)
    optimize(rows, **task, instruction="Name it.", learner=learner, max_samples=600, out=folder)
    return folder


def last_answer(texts):
    return [["", *re.findall(r"= (\w+)", text)][-1] for text in texts]


def test_the_panel_shows_the_results_points_intervals_and_baselines(composed):
    result = load_run(composed)
    explorer = Explorer(composed)
    assert (explorer.x.value, explorer.y.value) == ("tokens", "right")
    assert set(explorer.means.index.get_level_values(1)) == set(result.validated["prompt"])
    best = explorer.means.iloc[0]
    assert drawn(explorer, "chosen").tolist() == [[best["tokens"], 100 * best["right"]]]
    assert len(drawn(explorer, "your starting prompt")) > 0
    [(name, level)] = result.baselines["right"].items()
    assert drawn(explorer, name)[0, 1] == 100 * level
    bars = [bar for lines in explorer.scatter.axis.collections for bar in lines.get_segments()]
    for end, column in enumerate(["right_low", "right_high"]):
        drawn_ends = sorted(bar[end, 1] for bar in bars)
        assert drawn_ends == pytest.approx(sorted(100 * result.validated[column]))
    assert "flattered" in explorer.chosen.value
    assert len(set(explorer.point.options)) == len(result.validated)
    assert "product" not in explorer.chosen.value

    explorer.max_tokens.value = limit = result.validated["tokens"].min() + 0.5
    assert chosen(explorer) == result.choose(max_tokens=limit)


def test_a_prompt_keeps_its_nearest_examples_when_tried_or_exported(composed, tmp_path):
    explorer = Explorer(composed, model=last_answer)
    prompt = explorer.ranked[0].prompt
    assert prompt.nearest
    assert prompt.summary(inputs=True) in explorer.point.value
    explorer.form.inputs.value = "cat 99\ndog 99"
    explorer.form.references.value = "cat\ndog"
    explorer.form.button.click()
    assert "right 100.0" in explorer.form.outcome.value
    assert explorer.export(tmp_path / "a.json").read_text() == prompt.export(tmp_path / "b.json")


def test_runs_of_the_released_format_group_with_new_ones(tmp_path):
    for name in ("old", "new"):
        shutil.copytree(ROOT / "tests/format1/sql", tmp_path / name)
    params = load_run(tmp_path / "new").params | {"format_version": 2, "stop": "sentence"}
    (tmp_path / "new/params.json").write_text(json.dumps(params))
    old = json.loads((tmp_path / "old/params.json").read_text()) | {"stop": "sentence"}
    (tmp_path / "old/params.json").write_text(json.dumps(old))
    explorer = Explorer(tmp_path)
    assert list(explorer.tasks.values()) == [["new", "old"]]
    assert "other models" not in explorer.chosen.value


def test_a_click_selects_a_point_and_shows_its_outputs_as_text(folder):
    explorer = Explorer(folder / "a")
    explorer.scatter.figure.draw_without_rendering()
    x, y = explorer.scatter.axis.transData.transform((0, 100))
    explorer.scatter.click(SimpleNamespace(x=x + 3, y=y))
    assert f"{STARTS[1]} input" in explorer.reading.value
    explorer.point.index = explorer.means.index.get_level_values(1).get_loc(STARTS[3])
    assert explorer.form.prompt.value == STARTS[3]
    assert "&lt;b&gt;$you$ input" in explorer.reading.value


def test_a_typed_prompt_is_tried_with_what_can_be_rebuilt(folder):
    explorer = Explorer(folder / "b")
    explorer.form.prompt.value = "for me"
    explorer.weights["short"].value = 2
    explorer.form.button.click()
    assert re.search(r"“for me”, over \d+ outputs: short \d", explorer.form.outcome.value)
    assert "To score you, give" in explorer.form.outcome.value


def test_functions_and_missing_texts_are_asked_for(folder, tmp_path):
    shutil.copytree(folder / "a", tmp_path / "run", ignore=shutil.ignore_patterns("texts.*"))
    explorer = Explorer(tmp_path)
    assert "has no texts" in explorer.reading.value
    explorer.form.button.click()
    assert "type some inputs" in explorer.form.outcome.value
    explorer.form.inputs.value = "the end"
    explorer.form.button.click()
    assert "model was a function" in explorer.form.outcome.value

    explorer = Explorer(tmp_path, model=echo, rewards=RIVALS)
    explorer.form.prompt.value, explorer.form.inputs.value = "you you", "the end"
    explorer.form.button.click()
    assert "you 40.0, the 20.0" in explorer.form.outcome.value


def test_a_run_that_validated_nothing_can_still_be_tried(tiny, tmp_path):
    def interrupt(history):
        raise KeyboardInterrupt

    options = {"learner": Search(tokenizer=tiny("causal")), "callback": interrupt, "out": tmp_path}
    with pytest.warns(UserWarning, match="Interrupted"):
        result = optimize(INPUTS, model=echo, rewards=RIVALS, **options)
    explorer = Explorer(tmp_path, model=echo, rewards=RIVALS)
    explorer.form.button.click()
    assert "before they validated" in explorer.chosen.value
    assert f"“{result.best_prompt}”, over" in html.unescape(explorer.form.outcome.value)


def test_a_folder_without_runs_says_how_to_make_one(tmp_path):
    with pytest.raises(FileNotFoundError, match="morl study"):
        Explorer(tmp_path)


def test_the_published_study_opens_on_its_tasks_with_every_run():
    explorer = Explorer(ROOT / "outputs/published")
    assert list(explorer.tasks)[:2] == ["style", "translation"]
    assert "style (ablation)" in explorer.tasks
    assert len(explorer.runs.value) == 15
    study = Study.evaluated(explorer.folder)
    products = {
        run: study.scores(run, "test")["product"].mean() for run in study.evaluated_runs("style")
    }
    best_run = max(products, key=products.get)
    assert chosen(explorer) == study.best_prompt(best_run)
    assert explorer.means["product"].iloc[0] == pytest.approx(products[best_run])
    front = drawn(explorer, "front")
    best = 100 * explorer.means[["content", "style"]].max()
    assert (front[-1, 0], front[0, 1]) == pytest.approx(tuple(best))

    explorer.task.value = "translation"
    explorer.runs.value = explorer.runs.options[:1]
    assert len(explorer.means) > 1
    assert "test scores" not in explorer.chosen.value
    assert "BLEU (unigram)" in explorer.chosen.value
    assert list(explorer.form.typed_inputs()) == ["row", "input", "reference"]


def test_runs_that_were_validated_with_other_models_are_said_to_be(tmp_path):
    left_out = shutil.ignore_patterns("evaluation", "baselines", "transfer")
    shutil.copytree(ROOT / "outputs/published/style", tmp_path / "style", ignore=left_out)
    shutil.copy(ROOT / "outputs/published/profile.json", tmp_path)
    explorer = Explorer(tmp_path)
    assert "validated with other models" in explorer.chosen.value
    # Seed 0 of the searches does not list two model options that the others leave unset.
    explorer.runs.value = [run for run in explorer.runs.options if "search" in run]
    assert "validated with other models" not in explorer.chosen.value


def test_another_prompt_clears_the_form_and_another_axis_changes_nothing(folder):
    explorer = Explorer(folder, model=echo, rewards=RIVALS)
    explorer.point.index = 2
    explorer.form.prompt.value = "edited"
    explorer.form.button.click()
    explorer.y.value = "product"
    assert (explorer.point.index, explorer.form.prompt.value) == (2, "edited")
    assert "“edited”, over" in explorer.form.outcome.value
    explorer.point.index = 1
    assert (explorer.form.prompt.value, explorer.form.outcome.value) == (
        explorer.means.index[1][1],
        "",
    )
    explorer.form.button.click()
    explorer.task.index = 1
    assert (explorer.form.prompt.value, explorer.form.outcome.value) == (chosen(explorer), "")


def test_an_interrupt_leaves_the_form_ready(folder):
    def model(texts):
        raise KeyboardInterrupt

    explorer = Explorer(folder / "a", model=model, rewards=RIVALS)
    explorer.form.button.click()
    assert "Interrupted" in explorer.form.offer.value
    assert not explorer.form.button.disabled


def with_rewards_of(task, folder, tmp_path):
    """The run `b`, as if it had had the rewards of a task of the tiny profile."""
    run = shutil.copytree(folder / "b", tmp_path / "run")
    explorer = Explorer(run)
    saved = load_profile("tiny").tasks[task].task().describe()["rewards"]
    explorer.form.result.params["rewards"] = saved
    return explorer


def test_outputs_come_before_a_classifier_is_trained(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MORL_CACHE_DIR", str(cache := tmp_path / "empty"))
    explorer = with_rewards_of("style", folder, tmp_path)
    explorer.form.button.click()
    assert ">output</th>" in explorer.form.outcome.value
    assert "fine-tunes" in explorer.form.offer.value
    assert not cache.exists()
    explorer.form.score.click()
    assert ">style</th>" in explorer.form.outcome.value
    assert (cache / "classifiers").is_dir()
    explorer.form.button.click()
    assert (">style</th>" in explorer.form.outcome.value, explorer.form.offer.value) == (True, "")


def test_a_translation_is_never_scored_against_its_source(folder, tmp_path):
    explorer = with_rewards_of("translation", folder, tmp_path)
    explorer.form.inputs.value = "Guten Tag."
    explorer.form.score.click()
    assert "Type references to score content, BLEU." in explorer.form.outcome.value
    assert ">content</th>" not in explorer.form.outcome.value
    explorer.form.references.value = "Good day."
    explorer.form.score.click()
    assert ">content</th>" in explorer.form.outcome.value


def test_a_function_that_a_params_file_names_is_not_rebuilt():
    saved = {"kind": "function", "path": "mine:judge", "stands_for": "a model"}
    assert rebuilt({"rewards": {"judged": saved}}, {}) == {}
