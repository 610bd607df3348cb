"""A function is known by its code and its plain values, so that nothing stale is reused."""

import errno
import functools
import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from kills import assert_same
from servers import Server
from toys import INPUTS, Counting, echo

from morl_lib import Endpoint, load_run, optimize, rewards, score
from morl_lib.runs.identity.describe import changes, describe
from morl_lib.study.evaluation import evaluate
from morl_lib.study.pool import build_pool, load_pool
from morl_lib.study.study import Study


def defined(source):
    """As in a notebook's cell."""
    names = {"functools": functools, "np": np, "SimpleNamespace": SimpleNamespace}
    names |= {"__name__": "__main__", "rewards": rewards}
    exec(source, names)
    return names["f"]


def simple(trials):
    while trials.left >= 8:
        trials.score(["a", "b"], 4)
    return ["a"]


def learn(out, reward, model=echo, budget=80):
    return optimize(
        INPUTS, model=model, rewards={"r": reward}, learner=simple, max_samples=budget, out=out
    )


@pytest.mark.parametrize(
    "source",
    [
        "def f(x): return X",
        "def f(x): return [X for _ in x]",
        "def f(x, k=X): return k",
        "K = {'a': [X]}\ndef f(x): return K",
        "K = np.array([X])\ndef f(x): return K",
        "K = SimpleNamespace(a=X)\ndef f(x): return K.a",
        "def g(): return X\ndef f(x): return g()",
        "g = rewards.length(X)\ndef f(x): return g(x)",
        "f = (lambda k: lambda x: k)({X})",
        "f = functools.partial(lambda x, words: 0, words=[X])",
        "f = functools.partial(lambda x, key: 0, key='field X')",
        "f = functools.partial(lambda x, max_tokens: 0, max_tokens=X)",
        "@functools.cache\ndef f(x): return X",
        "class F:\n def __call__(self): return self.g()\n def g(self): return X\nf = F()",
        "class F:\n def g(self): pass\no = F(); o.k = X; f = o.g",
        "def f(x): pass\nf.stands_for = 'X'",
        "K = [('short', lambda o: X)]\ndef f(x): return K",
        "K = {n: SimpleNamespace(a=X) for n in range(40)}\ndef f(x): return K",
        "import pydantic as p\nclass M(p.BaseModel): a: int = p.Field(le=X)\nf = lambda x: M",
        "def leaks_secret(): return X\ndef f(x): return leaks_secret()",
        "f = functools.partial(lambda x, headers: 0, headers=['hX'])",
        "f = (lambda token: lambda x: token)('wX')",
        "def f(x): return dict(kX=1)",
        "import string\nK = string.Template('X')\ndef f(x): return K",
        "class F:\n @functools.cached_property\n def k(self): return X\nf = F()",
    ],
)
def test_an_edit_makes_another_function(source):
    one, again, other = (describe(defined(source.replace("X", x))) for x in "112")
    assert changes(json.loads(json.dumps(one)), again) == []
    assert changes(one, other)


@pytest.mark.parametrize(
    "source",
    [
        "def f(x):\n    'X'\n    return 1  # X",
        "UNUSED = X\ndef f(x): return 1",
        "API_KEY = 'X'\ndef f(x): return API_KEY",
        "K = {'url': 'a', 'password': 'X'}\ndef f(x): return K",
        "f = functools.partial(lambda x, key: 0, key='sk-X')",
        "def f(x): return X\nf.stands_for = 'the same'",
    ],
)
def test_remarks_and_secrets_do_not(source):
    assert changes(*(describe(defined(source.replace("X", x))) for x in "12")) == []


@pytest.mark.parametrize(
    "source",
    [
        "import mine.checks\ndef f(x): return mine.checks.g()",
        "def f(x):\n from mine.checks import g\n return g()",
    ],
)
def test_an_edit_in_a_package_of_the_users_counts(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "mine", raising=False)  # another test's
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").touch()

    def described(value):
        (tmp_path / "mine/checks.py").write_text(f"def g(): return {value}")
        try:
            return describe(defined(source))
        finally:
            sys.modules.pop("mine", None)
            sys.modules.pop("mine.checks", None)

    assert not changes(described(1), described(1))
    assert changes(described(1), described(2))


def test_no_key_of_a_dict_is_saved_that_might_be_a_secret():
    assert "sk-" not in str(describe(defined("K = {'sk-1234': 0}\ndef f(x): return K")))


def test_what_a_function_changes_during_a_comparison_does_not_count(tmp_path):
    source = "odd = []\ndef f(outputs, *_):\n odd.extend(o for o in outputs if 'z' in o)\n"
    reward = defined(source + " return [1] * len(outputs)")
    first = learn(tmp_path, reward)
    score(["z"], INPUTS, model=echo, rewards={"r": reward})
    assert learn(tmp_path, reward).seconds == first.seconds


@pytest.mark.filterwarnings("ignore:.* has changed, in")
def test_no_score_from_before_a_mend_chooses_the_result(tmp_path):
    def two(trials):
        trials.score(["first", "second"], 4)
        return ["first", "second"]

    source = "n = []\ndef f(outputs, *_):\n n.append(1)\n return [RESULT] * len(outputs)"
    task = {"model": echo, "learner": two, "max_samples": 160, "out": tmp_path}
    faulty = defined(source.replace("RESULT", "0.9 * (3 - len(n)) / (3 - len(n))"))
    with pytest.raises(ZeroDivisionError):
        optimize(INPUTS, **task, rewards={"r": faulty})
    assert load_run(tmp_path).validated["r"].tolist() == pytest.approx([0.9])
    result = optimize(INPUTS, **task, rewards={"r": defined(source.replace("RESULT", "0.1"))})
    assert result.validated["r"].tolist() == pytest.approx([0.1, 0.1])


@pytest.mark.filterwarnings("ignore:.* has changed, in")
def test_a_run_that_wound_up_spends_a_raised_budget_unless_it_is_too_small(tmp_path):
    def mine(trials):
        while trials.left >= 10:
            trials.score([f"draft {trials.left}"], 10)
        return [f"final {trials.left}", "other"]

    source = "n = []\ndef f(outputs, *_):\n n.append(1)\n return [RESULT] * len(outputs)"
    task = {"model": echo, "learner": mine, "out": tmp_path}
    faulty = defined(source.replace("RESULT", "0.9 * (16 - len(n)) / (16 - len(n))"))
    with pytest.raises(ZeroDivisionError):  # in the validation of the second finalist
        optimize(INPUTS, **task, rewards={"r": faulty}, max_samples=160)
    task["rewards"] = {"r": defined(source.replace("RESULT", "0.1"))}
    ended = optimize(INPUTS, **task, max_samples=160)
    assert (ended.outputs["split"] == "train").sum() == 140
    for budget in (161, 163):
        with pytest.warns(UserWarning, match="adds too few"):
            kept = optimize(INPUTS, **task, max_samples=budget)
        assert kept.outputs.equals(ended.outputs)
        assert kept.validated.equals(ended.validated)
    raised = optimize(INPUTS, **task, max_samples=480)
    assert 400 < raised.samples_used <= 480
    assert raised.outputs[: ended.samples_used].equals(ended.outputs)
    assert (raised.outputs["split"] == "train").sum() > 400


CACHING = """
state = {'calls': 0, 'value': VALUE}
cache = {}
def f(outputs, *_):
    state['calls'] += 1
    return [cache.setdefault(text, state['value']) for text in outputs]
"""


def test_what_a_function_changes_itself_does_not_count_but_an_edit_is_refused(tmp_path):
    reward = defined(CACHING.replace("VALUE", "0.9"))
    first = learn(tmp_path, reward)
    assert learn(tmp_path, reward).seconds == first.seconds
    assert learn(tmp_path, defined(CACHING.replace("VALUE", "0.9"))).seconds == first.seconds
    for budget in (80, 200):
        with pytest.raises(FileExistsError, match=r"(?s)overwrite=True.*'f' has changed.*value"):
            learn(tmp_path, defined(CACHING.replace("VALUE", "0.1")), budget=budget)
    assert load_run(tmp_path).seconds == first.seconds


def test_a_run_that_stopped_on_an_error_goes_on_once_it_is_mended(tmp_path):
    source = "n = []\ndef f(outputs, *_):\n n.append(1)\n return [RESULT] * len(outputs)"
    with pytest.raises(ZeroDivisionError):
        learn(tmp_path, defined(source.replace("RESULT", "(3 - len(n)) / (3 - len(n))")))
    mended = defined(source.replace("RESULT", "1"))
    with pytest.warns(UserWarning, match="'f' has changed.*resumes"):
        result = learn(tmp_path, mended)
    assert result.history["samples_used"].tolist()[:3] == [8, 16, 24]
    assert learn(tmp_path, mended).seconds == result.seconds


def test_a_mended_greedy_model_is_asked_again(tmp_path):
    source = "def f(texts): return [BAD if 'b' in t else t for t in texts]\nf.greedy = True"
    reward = defined("def f(outputs, *_): return [len(text) / len(text) for text in outputs]")
    with pytest.raises(ZeroDivisionError):
        learn(tmp_path, reward, defined(source.replace("BAD", "''")))
    assert learn(tmp_path, reward, defined(source.replace("BAD", "t"))).stop_reason == "max_samples"


def scoring(setup, value):
    """A reward whose score for the output `o` is the expression `value`."""
    return defined(f"{setup}\ndef f(outputs, *_): return [{value} for o in outputs]")


UNSEEN = [
    ("SECRET_WORDS = ['input X']", "float(o.endswith(SECRET_WORDS[0]))"),
    ("import collections\nK = collections.defaultdict(lambda: X / 9)", "K[o]"),
    ("import jinja2\nK = jinja2.Template('0.X')", "float(K.render())"),
    ("import sacrebleu\nK = sacrebleu.CHRF(X)", "K.sentence_score(o, ['input 1']).score / 100"),
]


def unseen(value, edit=UNSEEN[2]):
    return scoring(edit[0].replace("X", value), edit[1])


@pytest.mark.filterwarnings("ignore:Interrupted")
@pytest.mark.parametrize("stop_at", [None, 8], ids=["finished", "interrupted"])
@pytest.mark.parametrize("edit", UNSEEN)
def test_an_edit_that_only_the_scores_show_is_refused(tmp_path, edit, stop_at):
    first = learn(tmp_path, unseen("1", edit), Counting(stop_at))
    for budget in (80, 200):
        with pytest.raises(FileExistsError, match=r"rewards\.r: the reward has changed"):
            learn(tmp_path, unseen("2", edit), Counting(), budget)
    again = learn(tmp_path, unseen("1", edit), Counting())
    assert again.outputs["r"][: first.samples_used].equals(first.outputs["r"])


def test_notebook_01_scores_again_and_a_dry_run_does_not(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", mine := SimpleNamespace(f=unseen("1")))
    own = ["tasks.translation.rewards={r: {kind: function, path: 'mine:f'}}"]
    study = Study.open("tiny", tmp_path, [*own, "runs=[{method: product, tasks: [translation]}]"])
    [run] = study.grid()
    study.train(run)
    mine.f = unseen("2")
    assert study.status(run) == "finished"
    with pytest.raises(FileExistsError, match="the reward has changed"):
        study.status(run, rescore=True)
    with pytest.raises(FileExistsError, match="the reward has changed"):
        study.train(run)


def test_baselines_follow_an_edit_that_only_the_scores_show(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", mine := SimpleNamespace())
    own = ["tasks.translation.rewards={r: {kind: function, path: 'mine:f'}}"]
    for value in "12":
        mine.f = unseen(value)
        study = Study.open(
            "tiny", tmp_path, [*own, "runs=[{method: product, tasks: [translation]}]"]
        )
        study.train(study.grid()[0], overwrite=True)
        evaluate(study)
    assert set(study.scores(study.baselines("translation")[0], "test")["r"]) == {0.2}


def test_reopening_scores_few_outputs_with_every_score_among_them(tmp_path):
    reward = scoring("asked = []", "asked.append(o) or float(o == 'a input 1')")
    asked = reward.__globals__["asked"]
    learn(tmp_path, reward)
    asked.clear()
    load_run(tmp_path).outputs_where(split="train")
    assert not asked
    learn(tmp_path, reward)
    assert (len(asked), len(set(asked)), "a input 1" in asked) == (16, 16, True)
    (tmp_path / "texts.parquet").unlink()
    learn(tmp_path, reward)
    assert len(asked) == 16


@pytest.mark.filterwarnings("ignore:Interrupted")
@pytest.mark.parametrize("stop_at", [None, 8], ids=["finished", "interrupted"])
@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "killed or older"])
@pytest.mark.parametrize(
    ("setup", "value"),
    [
        ("import random", "random.random()"),
        ("import random", "0.5 + random.random() / 1e4"),
        ("", "1 / len(outputs)"),
        ("seen = set()", "(o not in seen, seen.add(o))[0]"),
        ("import itertools\nn = itertools.count(1)", "1 / next(n)"),
    ],
)
def test_a_reward_that_does_not_repeat_is_no_change(tmp_path, setup, value, has_record, stop_at):
    first = learn(tmp_path, reward := scoring(setup, value), Counting(stop_at))
    if not has_record:
        (tmp_path / "rescoring.json").unlink(missing_ok=True)
        reward = scoring(setup, value)
    again = learn(tmp_path, reward, Counting())
    assert again.outputs["r"][: first.samples_used].equals(first.outputs["r"])


@pytest.mark.filterwarnings("ignore:Interrupted")
@pytest.mark.parametrize("setup", ["import random as rng", "rng = np.random.default_rng(0)"])
def test_scoring_again_takes_none_of_a_rewards_draws(tmp_path, setup):
    random.seed(0)
    alone = learn(None, scoring(setup, "rng.random()"))
    random.seed(0)
    learn(tmp_path, reward := scoring(setup, "rng.random()"), Counting(3))
    assert_same(learn(tmp_path, reward, Counting()), alone)


def test_scoring_again_pays_for_nothing(tmp_path):
    server = Server(lambda request: "Score: 5")
    judge = rewards.judge(Endpoint("m", server.url), "Good?")

    def wrapped(outputs, inputs, references):
        return judge(outputs, inputs, references)

    first = learn(tmp_path, wrapped)
    (tmp_path / "rescoring.json").unlink()
    assert learn(tmp_path, wrapped).seconds == first.seconds
    server.shutdown()
    server.server_close()
    assert len(server.requests) == first.usage.loc["judge", "requests"]


def test_an_unseen_correction_is_validated_anew_and_later_edits_still_show(tmp_path):
    task = {"learner": simple, "starting_prompts": ["mine"], "max_samples": 160, "out": tmp_path}
    with pytest.raises(ConnectionError):
        optimize(INPUTS, **task, model=Counting(19, ConnectionError), rewards={"r": unseen("9")})
    assert load_run(tmp_path).validated["r"].tolist() == pytest.approx([0.9])
    task |= {"model": Counting(), "max_samples": 320}
    with pytest.warns(UserWarning, match="the reward has changed.*resumes"):
        result = optimize(INPUTS, **task, rewards={"r": unseen("1")})
    assert result.validated["r"].tolist() == pytest.approx([0.1] * len(result.validated))
    assert optimize(INPUTS, **task, rewards={"r": unseen("1")}).seconds == result.seconds
    with pytest.raises(FileExistsError, match="the reward has changed"):
        optimize(INPUTS, **task, rewards={"r": unseen("2")})


@pytest.mark.filterwarnings("ignore:Interrupted")
@pytest.mark.parametrize("stop_at", [None, 4], ids=["finished", "interrupted"])
def test_a_reward_may_gain_stands_for_and_is_then_known_by_it(tmp_path, stop_at):
    first = learn(tmp_path, scoring("START = 1", "START > 0"), Counting(stop_at))
    reward = scoring("START = 2", "START > 0")
    with pytest.raises(FileExistsError, match="give it the attribute `stands_for`"):
        learn(tmp_path, reward, Counting())
    reward.stands_for = "one"
    result = learn(tmp_path, reward, model := Counting())
    assert model.drawn == result.samples_used - first.samples_used
    reward.stands_for = "two"
    with pytest.raises(FileExistsError, match="stands_for: saved 'one', now 'two'"):
        learn(tmp_path, reward, Counting())


def test_a_model_that_changed_after_an_error_is_validated_anew(tmp_path):
    def two(trials):
        trials.score(["first", "second"], 4)
        return ["first", "second"]

    source = "n = []\ndef f(texts):\n n.append(1)\n return [str(RESULT)] * len(texts)"
    task = {"rewards": {"r": scoring("", "float(o)")}, "learner": two, "out": tmp_path}
    faulty = defined(source.replace("RESULT", "0.9 * (3 - len(n)) / (3 - len(n))"))
    with pytest.raises(ZeroDivisionError):
        optimize(INPUTS, **task, model=faulty, max_samples=160)
    corrected = defined(source.replace("RESULT", "0.1"))
    with pytest.warns(UserWarning, match="'f' has changed.*resumes"):
        result = optimize(INPUTS, **task, model=corrected, max_samples=160)
    assert result.validated["r"].tolist() == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("name", ["history.parquet", "result.json"])
def test_a_full_disk_leaves_a_finished_result_as_it_was(tmp_path, monkeypatch, name):
    first = learn(tmp_path, rewards.length(3))
    write = Path.write_bytes

    def full(path, data):
        if path.name == name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.raises(OSError, match="disk or quota is full"):
            learn(tmp_path, rewards.length(3), budget=200)
    kept = load_run(tmp_path)
    assert kept.stop_reason == "max_samples"
    pd.testing.assert_frame_equal(kept.outputs, first.outputs, check_like=True)
    assert learn(tmp_path, rewards.length(3), budget=200).samples_used > 150


def test_a_studys_baselines_and_pool_follow_an_edited_reward(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "rows.txt").write_text("".join(f"row {i}\n" for i in range(24)))
    task = {"data": "rows.txt", "model": {"kind": "function", "path": "toys:echo"}}
    task["rewards"] = {"r": {"kind": "function", "path": "edited:reward"}}
    profile = {"tasks": {"own": task}, "max_samples": 80, "sql": {"policy": tiny("causal")}}
    profile["search"] = {"tokenizer": tiny("causal"), "candidates": 16, "shortlist": None}
    profile["evaluation"] = {"fluency": {"name": tiny("causal")}}
    (tmp_path / "own.yaml").write_text(json.dumps(profile))

    def evaluated(value):
        (tmp_path / "edited.py").write_text(f"def reward(o, *_): return [{value}] * len(o)")
        sys.modules.pop("edited", None)
        study = Study.open(tmp_path / "own.yaml", tmp_path / "out")
        study.train(study.grid()[0], overwrite=True)
        evaluate(study)
        return study

    build_pool(evaluated(0.9), "own", prompts=1, inputs=2, samples=1)
    study = evaluated(0.1)
    assert set(study.scores(study.baselines("own")[0], "test")["r"]) == {0.1}
    with pytest.raises(FileExistsError, match="'edited:reward' has changed"):
        build_pool(study, "own", prompts=1, inputs=3, samples=1)
    assert load_pool(tmp_path / "out/pool")["own"].rewards.shape == (2, 1, 1, 1)


def test_a_run_opens_though_its_reward_can_no_longer_be_called(tmp_path, monkeypatch):
    reward = scoring("import os", "float(os.environ['SCORE'])")
    monkeypatch.setenv("SCORE", "0.5")
    first = learn(tmp_path, reward)
    monkeypatch.delenv("SCORE")
    with pytest.warns(UserWarning, match="could not be checked for edits"):
        assert learn(tmp_path, reward).seconds == first.seconds
