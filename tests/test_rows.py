"""One definition of a row serves the split, the learners, validation and `compare`."""

import warnings

import pandas as pd
import pytest
from toys import echo, has

from morl_lib import Compose, compare, optimize, rewards, score
from morl_lib.data import as_table
from morl_lib.runs.rows import split

EXACT = {"right": rewards.exact()}


def says_prompt(texts):
    return [text.split()[0] for text in texts]


def returning(*prompts):
    def learner(trials):
        trials.score(prompts, len(trials.train))
        return prompts

    return learner


def test_sorted_validation_rows_are_sampled_fairly():
    rows = [{"input": f"row {i}", "reference": "ab"[i // 100]} for i in range(200)]
    train = [{"input": f"train {i}", "reference": "a"} for i in range(8)]
    task = {"model": says_prompt, "rewards": EXACT, "learner": returning("a", "b", "c")}
    result = optimize(train, **task, validation=rows, max_samples=2000)
    assert result.checks[0]["row"].nunique() == 83
    assert result.validated["right"].max() == pytest.approx(0.5, abs=0.01)


def test_rows_that_share_an_input_but_not_their_columns_are_all_used():
    rows = [{"input": f"passage {i}", "question": f"q{j}"} for i in range(12) for j in range(10)]
    asked = set()
    task = {"model": lambda texts: asked.update(texts) or texts, "rewards": {"a": has("a")}}
    template = "{prompt}|{input}|{question}"
    optimize(rows, **task, template=template, learner=returning("p"), max_samples=800)
    assert len(asked) == 120
    assert list(map(len, split(as_table(rows, columns=["question"])))) == [90, 30]


def test_compose_scores_every_question_of_a_passage():
    rows = [{"input": f"p{i}", "q": f"q{j}", "reference": "x"} for i in range(4) for j in range(10)]
    task = {"model": echo, "rewards": EXACT, "template": "{prompt}\n{input} {q}"}
    result = optimize(rows, **task, instruction="Go.", max_samples=600)
    assert result.outputs["row"].nunique() == 40


def test_gains_agree_with_scores_and_copies_are_one_piece_of_evidence():
    rows = [{"input": "thanks", "reference": "a"}] * 10
    rows += [{"input": f"row {i}", "reference": "b"} for i in range(6)]
    evidence = compare(["b", "a"], rows, model=says_prompt, rewards=EXACT)
    gain = evidence.gains.set_index("measure").loc["right"]
    assert gain["gain"] == -evidence.scores["right"].diff()[1] == -0.25
    distinct = [row | {"input": f"row {i}"} for i, row in enumerate(rows)]
    narrow = compare(["b", "a"], distinct, model=says_prompt, rewards=EXACT).gains.iloc[0]
    assert gain["high"] - gain["low"] > 1.7 * (narrow["high"] - narrow["low"])


def test_prompts_that_agree_on_ten_rows_may_differ_on_others():
    rows = [{"input": f"row {i}", "reference": "a"} for i in range(10)]
    gain = compare(["a 1", "a 2"], rows, model=says_prompt, rewards=EXACT).gains.iloc[0]
    unseen = 1 - 0.025 ** (1 / 10)  # a share of rows that a sample of ten can miss
    assert gain[["gain", "low", "high"]].tolist() == pytest.approx([0, -unseen, unseen])


def test_validation_rows_are_not_trained_on():
    rows = [f"row {i}" for i in range(40)]
    task = {"model": echo, "rewards": {"a": has("a")}, "learner": returning("p")}
    outputs = optimize(rows, **task, validation=[" ROW 0", *rows[1:12]], max_samples=800).outputs
    assert set(outputs.query("split == 'train'")["input"]) == set(rows[12:])
    with pytest.warns(UserWarning, match="Every row of the data is also a validation row"):
        optimize(rows, **task, validation=rows, max_samples=800)


def test_spellings_of_one_row_stay_on_one_side():
    rows = [form.format(i) for i in range(16) for form in ("Row {}", "row {} ", "ROW  {}")]
    train, validation = split(as_table(rows))
    sides = [set(side["input"].str.split().str[1]) for side in (train, validation)]
    assert sides[0].isdisjoint(sides[1])
    assert (len(train), len(validation)) == (36, 12)


def test_compare_says_when_a_prompt_shows_a_scored_row():
    rows = pd.DataFrame({"input": [f"row {i}" for i in range(20)], "reference": "yes"})
    task = {"model": echo, "rewards": EXACT, "template": "{prompt}\nIn: {input}\nOut:"}
    with pytest.warns(UserWarning, match="Prompt 2 holds 1 of the 20 scored rows"):
        compare(["", "Say.\nIn: Row 12\nOut: yes"], rows, **task)
    result = optimize(rows, **task, learner=Compose(examples=2), instruction="Go.", max_samples=200)
    shown = next(prompt for prompt in result.validated["prompt"] if prompt.examples)
    with pytest.warns(UserWarning, match=f"holds {len(shown.examples)} of"):
        score([shown], rows, **task)
    with warnings.catch_warnings(action="error"):
        compare(["Say yes.\nIn: row 120\nOut: yes"], rows, **task)


@pytest.mark.parametrize(
    ("output", "references", "loose"), [("Yes.", ["yes"], True), ("y", ["yes", "y"], False)]
)
def test_accuracy_agrees_with_the_reward(output, references, loose):
    rows = [{"input": f"{i}", "reference": references if i % 2 else ["no"]} for i in range(8)]
    task = {"model": lambda texts: [output] * len(texts), "rewards": {"r": rewards.exact(loose)}}
    assert compare([""], rows, **task).accuracy.iloc[0].to_dict() == {"no": 0, "yes": 1}


def test_the_templates_fields_are_filled_from_the_data():
    asked = []
    task = {"model": lambda texts: asked.extend(texts) or texts, "rewards": {"a": has("a")}}
    rows = {"input": ["q"], "Choices": [["x", "y"]], "unused": ["z"]}
    score(["p"], rows, **task, template='{prompt} {input} {choices} {"a": 1} {other}')
    assert asked == ['p q x, y {"a": 1} {other}']


def test_a_function_is_asked_once_for_each_row_unless_more_is_asked_for():
    asked = []
    task = {"model": lambda texts: asked.extend(texts) or texts, "rewards": {"a": has("a")}}
    compare(["a", "b"], [f"row {i}" for i in range(20)], **task)
    assert len(asked) == 40


def test_best_of_keeps_the_highest_product_and_refuses_references():
    draws = iter(["a", "b", "a b", "", "b", "", "", "a"])
    goals = {"a": has("a", otherwise=0.1), "b": has("b", otherwise=0.5)}
    task = {"model": lambda texts: [next(draws) for _ in texts], "rewards": goals, "best_of": 4}
    rows = {"input": ["x", "y"], "reference": ["a", "b"]}
    with pytest.raises(ValueError, match="reference_column=None"):
        score([""], rows, **task)
    evidence = compare([""], rows, **task, reference_column=None)
    assert evidence.outputs["output"].tolist() == ["a b", "a"]
    assert evidence.usage.loc["model", "requests"] == 8
    assert "best of 4" in repr(evidence)
