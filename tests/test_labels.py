"""A task model with labels: its probabilities, every learner on it, and its exported code."""

import pandas as pd
import pytest
import torch
import yaml
from test_models import exported

from morl_lib import SQL, Compose, HFModel, Search, compare, optimize, rewards, score
from morl_lib.engine import labels as engine
from morl_lib.study import evaluation
from morl_lib.study.corpora import fetch
from morl_lib.study.study import Study

MASKED = "distilbert/distilroberta-base"
WORDS = {0: " terrible", 1: " great"}
TEMPLATE = "{input} {prompt} <mask> ."
GOOD, BAD = ["lovely", "superb", "a joy", "fine"], ["awful", "dull", "a mess", "poor"]
ROWS = [
    {"input": f"The {thing} is {word}.", "reference": int(word in GOOD)}
    for thing in ("film", "soup")
    for word in GOOD + BAD
]


def probabilities(model, template, texts):
    def keep(outputs, inputs, references, *, probabilities):
        seen.extend(zip(outputs, probabilities, strict=True))
        return [0] * len(outputs)

    seen = []
    score(["It was"], texts, model=model, template=template, rewards={"r": keep}, samples=1)
    return seen


@pytest.mark.parametrize("kind", ["masked", "causal", "chat", "seq2seq"])
def test_probabilities_are_those_of_plain_transformers_code(tiny, kind):
    texts, template = ["you and the dog", "a <mask> of my own " * 3, "no"], "{prompt}: {input}"
    if kind == "masked":
        model, template = HFModel(MASKED, labels=WORDS, precision="float32"), TEMPLATE
    else:
        words = {"a": " you", "b": " the dog", "c": " the house is"}
        model = HFModel(tiny(kind), labels=words, precision="float32")
    code = exported(model, "It was", template=template)
    for text, (output, chances) in zip(texts, probabilities(model, template, texts), strict=True):
        theirs = code["probabilities"](text)
        assert torch.tensor([*chances.values()]).log().tolist() == pytest.approx(
            torch.tensor([*theirs.values()]).log().tolist(), abs=1e-3
        )
        assert output == code["generate"](text) == max(chances, key=chances.get)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": "{prompt} {input}"}, "needs one <mask>"),
        ({"data": [{"input": "a", "reference": 2}]}, r"'2' in row 0 is none of the labels"),
        ({"model": HFModel(MASKED, labels={0: " unsplendid", 1: " great"})}, "is 4 tokens"),
        ({"model": HFModel(MASKED, labels={0: " great", 1: " great"})}, "Make them differ"),
        ({"model": lambda texts: texts}, "needs an HFModel with `labels`"),
    ],
)
def test_a_bad_task_is_refused_before_the_weights_load(changes, message, monkeypatch):
    monkeypatch.setattr(HFModel, "load", pytest.fail)
    task = {"data": ROWS, "model": HFModel(MASKED, labels=WORDS), "template": TEMPLATE}
    with pytest.raises(ValueError, match=message):
        score([""], **task | changes, rewards={"p": rewards.label_probability()})


@pytest.mark.parametrize("name", ["sql", "search", "compose"])
def test_every_learner_runs_and_a_label_that_is_never_predicted_is_named(tiny, name):
    learner = {
        "sql": SQL(policy=tiny("causal"), hidden_size=16, prompts=4),
        "search": Search(tokenizer=tiny("causal"), candidates=16),
        "compose": Compose(),
    }[name]
    model = HFModel(tiny("causal"), labels={0: " you", 1: " the dog is in the house"})
    task = {"model": model, "rewards": {"p": rewards.label_probability()}}
    with pytest.warns(UserWarning, match=r"never predicted the labels \['1'\]"):
        result = optimize(ROWS, **task, learner=learner, max_samples=100)
    assert compare([result.best_prompt], ROWS, **task).accuracy.to_numpy().tolist() == [[1, 0]]


def test_compose_edits_a_masked_models_instruction_and_counts_every_pass(monkeypatch):
    passes, logits_at = [], engine.logits_at
    monkeypatch.setattr(engine, "logits_at", lambda *a: passes.extend(a[1]) or logits_at(*a))
    task = {"model": HFModel(MASKED, labels=WORDS), "template": TEMPLATE}
    task["rewards"] = {"p": rewards.label_probability()}
    result = optimize(
        ROWS, **task, instruction="It was", learner=Compose(max_tokens=3), max_samples=480
    )
    assert len(result.outputs) < len(passes) == result.samples_used <= 480
    assert set(result.outputs["prompt"].str.split().str.len()) == {0, 2, 3}
    ours, typed = score([result.best_prompt, "It was"], ROWS, **task)["p"]
    assert ours > typed


@pytest.mark.full
def test_rlprompts_published_accuracy():
    task = {"model": HFModel("FacebookAI/roberta-large", labels=WORDS), "template": TEMPLATE}
    task |= {"input_column": "sentence", "reference_column": "label"}
    prompt, published = "AgentMediaGradeOfficials Grade", 94.2
    rows = fetch("few-shot/sst-2/16-100/test.tsv")
    right = score([prompt], rows, **task, rewards={"right": rewards.exact()})["right"]
    assert 100 * right.item() == pytest.approx(published, abs=0.5)


def test_splits_that_share_their_test_rows_score_a_baseline_once(tiny, tmp_path, monkeypatch):
    pd.DataFrame(ROWS[:4]).to_csv(tmp_path / "test.csv")
    pd.DataFrame(ROWS[2:6]).to_csv(tmp_path / "other.csv")
    shared = {"model": {"name": tiny("masked"), "labels": {0: " you", 1: " the"}}}
    shared |= {"template": TEMPLATE, "rewards": {"p": {"kind": "label_probability"}}}
    tasks = {}
    for number, test in enumerate(["test.csv", "test.csv", "other.csv"]):
        pd.DataFrame(ROWS[6 + number :]).to_csv(tmp_path / f"{number}.csv")
        tasks[f"split{number}"] = shared | {"data": f"{number}.csv", "test": test}
    profile = {"tasks": tasks, "evaluation": {"fluency": {"name": tiny("causal")}}}
    (tmp_path / "splits.yaml").write_text(yaml.safe_dump(profile))
    study, scored = Study.open(tmp_path / "splits.yaml", tmp_path / "out"), []
    score_baseline = evaluation.score_baseline
    monkeypatch.setattr(
        evaluation, "score_baseline", lambda s, b: scored.append(b.task) or score_baseline(s, b)
    )
    rows = [study.baselines(task)[0] for task in tasks]
    for row in rows:
        evaluation.refresh(study, row)
    assert scored == ["split0", "split2"]
    assert study.scores(rows[0], "test").equals(study.scores(rows[1], "test"))
