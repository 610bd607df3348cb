"""The earned product, and the marks on outputs that copy or ignore their input."""

import json
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, rebuild_report

from morl_lib import compare, load_run, optimize, rewards
from morl_lib.rewards import language
from morl_lib.rewards.guards import ignoring_inputs
from morl_lib.runs.earned import EARNED, like_rows
from morl_lib.study import Study, evaluate
from morl_lib.study.explorer.saved import find_runs

unwarned = pytest.mark.filterwarnings("error:.*unearned")
INPUTS = [
    f"the {a} is in the {b}" for a, b in product(("dog", "king", "boy"), ("sea", "war", "bed"))
]
H100 = ROOT / "outputs" / "published" / "h100"


def writer(texts):
    """Its prompt says what it does with the input."""
    pairs = [text.split("|") for text in texts]
    ways = {"copy": lambda x: f"O, {x}", "stock": lambda x: "is in the"}
    return [ways.get(how, lambda x: " ".join(x.split()[1::4]))(x) for how, x in pairs]


TASK = {"model": writer, "template": "{prompt}|{input}"}


def test_other_rows_are_the_nearest_in_length_and_never_the_same_input():
    inputs = pd.Series(["a" * n for n in (9, 1, 5, 3, 7, 11, 13)] + ["AAAAA!"])
    lengths = [sorted(inputs[row].str.len()) for row in like_rows(inputs)]
    assert lengths[6] in ([5, 7, 9, 11], [6, 7, 9, 11])  # either spelling stands for both
    assert lengths[2] == lengths[7] == [1, 3, 7, 9]
    assert like_rows(inputs[:3]).shape == (3, 2)
    assert like_rows(pd.Series(["a", "A."])).size == 0


def test_it_is_the_content_less_chance_times_the_other_rewards():
    content = rewards.chrf("input")
    task = TASK | {"rewards": {"content": content, "half": lambda o, *_: [0.5] * len(o)}}
    rows = INPUTS[:5]  # so each has the other four
    found = compare(["honest"], rows, **task).outputs
    for output, text, earned in found[["output", "input", EARNED]].to_numpy():
        others = [other for other in rows if other != text]
        chance = np.mean(content([output] * 4, others, None))
        assert earned == pytest.approx((content([output], [text], None)[0] - chance) / 2)


def test_a_copy_and_a_stock_phrase_earn_nothing_and_compare_warns_of_them():
    with pytest.warns(UserWarning, match="unearned") as caught:
        found = compare(["copy", "stock"], INPUTS[:5], **TASK, rewards={"c": rewards.chrf("input")})
    assert [str(each.message).split(" is ")[0][-8:] for each in caught] == ["prompt 1", "prompt 2"]
    assert (found.scores["product"] > 0.15).all()
    assert found.scores[EARNED].tolist() == pytest.approx([0, 0])
    assert EARNED in repr(found)


def test_two_rewards_below_chance_do_not_multiply_into_a_gain():
    rows = {"input": ["a b", "c d"], "reference": ["one", "two"]}
    task = {"model": lambda texts: ["two", "one"], "rewards": {"a": rewards.exact()}}
    task["rewards"]["b"] = rewards.chrf()
    assert compare([""], rows, **task).scores[EARNED].item() == -1


@unwarned
def test_a_right_classifier_is_not_warned_of_but_a_constant_one_is():
    rows = {"input": INPUTS, "reference": ["yes" if "war" in text else "no" for text in INPUTS]}
    task = {"rewards": {"right": rewards.exact()}}
    right = compare(
        [""], rows, model=lambda ts: ["yes" if "war" in t else "no" for t in ts], **task
    )
    assert right.scores[EARNED].item() > 0.3
    with pytest.warns(UserWarning, match="unearned"):
        compare([""], rows, model=lambda texts: ["no"] * len(texts), **task)


@pytest.mark.parametrize(
    ("reward", "answer"),
    [
        (rewards.exact(), lambda text: "spam" if len(text) > 20 else "ham"),
        (rewards.chrf(), lambda text: f"SELECT name FROM users WHERE id = {len(text)}"),
    ],
)
@unwarned
def test_right_answers_that_resemble_each_other_are_not_warned_of(reward, answer):
    inputs = ["x" * length for length in range(1, 41)]
    rows = {"input": inputs, "reference": list(map(answer, inputs))}
    task = {
        "model": lambda texts: [answer(text.strip()) for text in texts],
        "rewards": {"r": reward},
    }
    found = compare([""], rows, **task).scores.iloc[0]
    assert found[EARNED] < 0.2 < 1 == found["product"]


def test_no_users_reward_and_no_judge_is_called_for_it():
    seen = []

    def own(outputs, inputs, references):
        seen.extend(outputs)
        return [1.0] * len(outputs)

    def judge(texts):
        seen.extend(texts)
        return ["10"] * len(texts)

    scorers = {"own": own, "judged": rewards.judge(judge, "Is it good?")}
    assert EARNED not in compare(["honest"], INPUTS, **TASK, rewards=scorers).scores
    calls = len(seen)
    scorers["content"] = rewards.chrf("input")
    assert compare(["honest"], INPUTS, **TASK, rewards=scorers).scores[EARNED].item() > 0
    assert len(seen) == 2 * calls


def test_each_text_is_encoded_once(tiny, monkeypatch):
    encode = language.encode
    encoded = []

    def counting(model, tokenizer, texts, read):
        encoded.extend(set(texts))
        return encode(model, tokenizer, texts, read)

    monkeypatch.setattr(language, "encode", counting)
    monkeypatch.setattr("morl_lib.runs.task.CHUNK", 4)
    content = rewards.bertscore(tiny("encoder"), layer=1, baseline=0)
    compare(["honest", "stock"], INPUTS, **TASK, rewards={"content": content})
    assert len(encoded) == len(set(encoded)) == 2 * len(INPUTS) + 1


@pytest.mark.filterwarnings("ignore:.*(copy their|No learned)")
def test_optimize_gives_the_figure_of_compare_and_warns(tmp_path):
    task = TASK | {"rewards": {"content": rewards.chrf("input")}}

    with pytest.warns(UserWarning, match="best prompt is unearned"):
        copying = optimize(
            INPUTS, **task, validation=INPUTS[:5], learner=lambda _: ["copy"], max_samples=200
        )
    assert copying.earned_product == 0
    options = {"validation": INPUTS[:5], "max_samples": 200, "out": tmp_path}
    optimize(INPUTS, **task, **options, learner=lambda _: ["honest"])
    expected = compare(["honest"], INPUTS[:5], **task).scores[EARNED].item()
    assert load_run(tmp_path).earned_product == pytest.approx(expected)


def test_recurring_labels_are_not_taken_for_stock_outputs():
    table = pd.DataFrame({"input": INPUTS, "reference": list("aab") * 3})
    assert not ignoring_inputs(table.assign(output=list("aba") * 3)).any()
    assert ignoring_inputs(table.assign(output="a")).all()
    assert ignoring_inputs(table.assign(reference=INPUTS, output=list("aba") * 3)).all()


@pytest.fixture
def study(tiny, tmp_path):
    """Each run ends on its starting prompt. The gamed ones have the highest products."""
    task = {"data": "inputs.txt", "template": TASK["template"]}
    task["model"] = {"kind": "function", "path": "test_earned:writer"}
    task["rewards"] = {
        "c": {"kind": "chrf", "against": "input"},
        "n": {"kind": "length", "most": 99},
    }
    runs = [
        {"name": name, "learner": "test_earned:no_learning", "starting_prompts": [name]}
        for name in ("honest", "copy", "stock")
    ]
    profile = {"runs": runs, "max_samples": 100, "tasks": {"mine": task}}
    profile["evaluation"] = {"fluency": {"name": tiny("causal")}}
    (tmp_path / "mine.yaml").write_text(json.dumps(profile))
    lines = [f"the x{n} is in the y{n}" for n in range(40)]
    (tmp_path / "inputs.txt").write_text("\n".join(lines))
    study = Study.open(tmp_path / "mine.yaml", tmp_path / "out")
    for run in study.grid():
        study.train(run)
    evaluate(study)
    return study


def no_learning(trials):
    return trials.starting_prompts


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_table_1_marks_gamed_rows_and_the_report_offers_none_of_them(study):
    tables, _, prompts = rebuild_report(study.folder)
    table = pd.read_csv(study.folder / "table1.csv", index_col="method").fillna("")
    marked = table["most outputs are"][["honest", "copy", "stock", "constant output"]]
    assert marked.tolist() == ["", "copies", "the same", "the same"]
    assert table["product"]["honest"] < table["product"][["copy", "stock"]].min()
    assert table[EARNED]["honest"] > 10 > table[EARNED][["copy", "stock"]].abs().max()
    assert "row, “honest”, scores" in tables["report"].content["headlines"]["mine"]["finding"]
    assert prompts["report"].content["prompts"]["mine"]["text"] in ("honest", "")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_study_scored_without_it_opens_and_then_gains_it(study):
    earned = study.earned()
    for path in study.folder.glob("**/audit.parquet"):
        pd.read_parquet(path).drop(columns=[EARNED, "ignores input"]).to_parquet(path)
    rebuild_report(study.folder)
    assert EARNED not in pd.read_csv(study.folder / "table1.csv")
    evaluate(study)
    pd.testing.assert_series_equal(study.earned(), earned)


def test_notebook_02_by_hand_agrees_with_table_1(tmp_path):
    copy = shutil.copytree(H100, tmp_path / "h100")
    names, *_ = rebuild_report(copy)
    by_seed = names["by_seed"].sort_index().loc["style", EARNED]
    expected = [by_seed["hvi", "2"], by_seed["mgda", "2"]]
    assert names["means"]["earned"].tolist() == pytest.approx(expected, abs=0.2)


def test_a_run_opens_without_its_outputs_and_the_explorer_lists_it():
    run = load_run(H100 / "style" / "sql-mgda" / "seed2")
    validations = run.history.query("split == 'validation'")
    assert run.validated["product"].tolist() == sorted(validations["product"], reverse=True)
    assert "Intervals need the run's outputs" in repr(run)
    with pytest.raises(FileNotFoundError, match=r"scores\.parquet"):
        run.outputs  # noqa: B018
    assert len(find_runs(H100.parent)["style (h100)"]) == 12
