"""A classifier that learns its label words."""

import runpy

import numpy as np
import pytest
from kills import assert_same

from morl_lib import Compose, HFModel, compare, load_run, optimize, rewards
from morl_lib.engine import labels as engine
from morl_lib.optimizer import classifiers
from morl_lib.optimizer.label_words import balanced_shifts
from morl_lib.runs.goal import Goal
from morl_lib.runs.prompt import Parts, Prompt

THINGS = {
    "food": "soup bread cheese rice pasta cake salad beef apple pie butter honey",
    "animal": "dog horse tiger rabbit eagle whale goat snake wolf bear mouse fox",
    "place": "Paris Tokyo Kenya Texas Berlin Peru Cairo Sweden London India Rome Ohio",
}
ROWS = [
    {"input": f"{t}.", "reference": kind} for kind, some in THINGS.items() for t in some.split()
]
GOALS = {"p": rewards.label_probability()}
MASKED = "{input} {prompt} <mask> ."


def test_real_words_are_learned_from_rows_and_every_pass_is_counted(tmp_path, monkeypatch):
    passes, logits_at = [], engine.logits_at
    monkeypatch.setattr(engine, "logits_at", lambda *a: passes.extend(a[1]) or logits_at(*a))
    model = HFModel("distilbert/distilroberta-base", labels="learn", precision="float32")
    task = {"model": model, "template": MASKED, "rewards": GOALS}
    seen = [row for number, row in enumerate(ROWS) if number % 6]
    result = optimize(seen, **task, instruction="It is a", max_samples=260, out=tmp_path)
    assert len(passes) == result.samples_used <= 260

    prompt = load_run(tmp_path).best_prompt
    assert list(prompt.words) == sorted(THINGS)
    assert {len(own["words"]) for own in prompt.words.values()} == {32}
    assert next(iter(prompt.words["food"]["words"])).strip() in repr(result)
    evidence = compare([prompt, "It is a"], ROWS[::6], **task)
    assert evidence.parts()[0].eval("output == reference").mean() >= 5 / 6
    prompt.export(tmp_path / "classifier.py")
    probabilities = runpy.run_path(str(tmp_path / "classifier.py"))["probabilities"]
    theirs = [probabilities(row["input"])[row["reference"]] for row in ROWS[::6]]
    assert theirs == pytest.approx(evidence.parts()[0]["p"].tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ["masked", "causal", "chat"])
@pytest.mark.filterwarnings("ignore:Interrupted")
def test_rows_are_scored_by_words_that_never_saw_them_and_a_run_resumes(tiny, tmp_path, kind):
    """The labels are noise, which words fitted on a row would get right."""
    rng = np.random.default_rng(0)
    rows = [{"input": f"the {n} dog", "reference": rng.choice(list("abc"))} for n in range(60)]
    model = HFModel(tiny(kind), labels="learn", precision="float32")
    task = {"model": model, "rewards": {"right": rewards.exact()}, "max_samples": 400}
    task |= {"template": MASKED if kind == "masked" else "{prompt}\n{input}", "instruction": "you"}
    alone = optimize(rows, **task)
    assert alone.outputs.query("split == 'train'")["right"].mean() < 0.5

    def interrupt(history):
        if len(history) == 3:
            raise KeyboardInterrupt

    optimize(rows, **task, out=tmp_path, callback=interrupt)
    classifiers.recent_logs.cache_clear()
    resumed = optimize(rows, **task, out=tmp_path)
    assert_same(resumed, alone)
    resumed.export(tmp_path / "classifier.py")
    generate = runpy.run_path(str(tmp_path / "classifier.py"))["generate"]
    assert resumed.checks[0]["input"].map(generate).tolist() == resumed.checks[0]["output"].tolist()


@pytest.mark.filterwarnings("ignore:.* never predicted")
def test_a_hundred_labels_fit(tiny):
    rows = [
        {"input": f"{label} and {n}", "reference": label} for label in range(100) for n in range(3)
    ]
    task = {"model": HFModel(tiny("causal"), labels="learn"), "rewards": GOALS}
    result = optimize(rows, **task, learner=Compose(examples=0), max_samples=1600)
    assert len(result.best_prompt.words) == 100
    with pytest.raises(ValueError, match="2 to 100 of them, not 101"):
        optimize([*rows, {"input": "x", "reference": "more"}], **task)


def test_the_product_favours_a_weak_label_more_than_the_average_does():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 3
    logits = rng.normal(size=(3000, 3)) + np.eye(3)[labels] * [3, 3, 0.5]
    shifts = {
        m: balanced_shifts(logits, labels, Goal(["r"], m, m, {})) for m in ("product", "average")
    }
    recalls = {m: np.mean((logits + shifts[m]).argmax(1)[labels == 2] == 2) for m in shifts}
    assert recalls["product"] > recalls["average"]


def test_what_cannot_have_words_is_refused(tiny):
    task = {"model": HFModel(tiny("causal"), labels="learn"), "rewards": GOALS}
    with pytest.raises(ValueError, match="give its `best_prompt`"):
        compare(["a"], ROWS, **task)
    with pytest.raises(ValueError, match="Only the learner `compose`"):
        optimize(ROWS, **task, learner="search")


def test_results_with_one_text_and_other_label_words_differ():
    def result(word):
        words = {"yes": {"words": {word: 1.0}, "tokens": [1], "bias": 0.0}}
        return Prompt("It was", Parts("It was", words=words)).from_run({"template": "{prompt}"})

    assert result(" good") != result(" fine")
    assert len({result(" good"), result(" good"), result(" fine")}) == 2
    assert result(" good") == "It was"
