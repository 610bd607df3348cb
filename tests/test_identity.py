"""A model is known by its weights, and a function by a name that tells it from another."""

import functools
import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
from toys import INPUTS, Counting, echo, has, noisy

from morl_lib import HFModel, Search, load_run, optimize, rewards
from morl_lib.runs.identity import weights as identity
from morl_lib.runs.identity.describe import changes, describe
from morl_lib.runs.imports import Function
from morl_lib.study import stand_in


class Hub:
    """A repository in an offline cache of the hub."""

    def __init__(self, cache, name, source):
        self.name, self.source = f"someone/{name}", source
        self.folder = cache / f"models--someone--{name}"

    def commit(self, digit, other_weights=False):
        snapshot = shutil.copytree(self.source, self.folder / "snapshots" / (digit * 40))
        (snapshot / "README.md").write_text(digit)
        if other_weights:
            weights = snapshot / "model.safetensors"
            weights.write_bytes(weights.read_bytes()[:-4] + bytes([1, 2, 3, 4]))
        (self.folder / "refs").mkdir(exist_ok=True)
        (self.folder / "refs/main").write_text(snapshot.name)
        for cached in (identity.download, stand_in.trained):
            cached.cache_clear()  # as in a new process
        return snapshot.name


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return lambda kind: Hub(tmp_path / "hub", f"{kind}-{tmp_path.name}x", tiny(kind))


def learn(out, model, reward, budget=80):
    learner = Search(shortlist=None, candidates=16, scouts=0)
    options = {"learner": learner, "max_samples": budget, "out": out}
    return optimize(INPUTS, model=model, rewards={"a": reward}, **options)


def as_released(run):
    """It saved only the revision."""
    for path in (run / "result.json", run / "resume/progress.json"):
        saved = json.loads(path.read_bytes())
        for model in saved["provenance"]["models"].values():
            del model["weights"], model["token_ids"]
        path.write_text(json.dumps(saved))


@pytest.mark.parametrize("older", [False, True])
def test_a_new_readme_changes_nothing_and_new_weights_can_be_pinned_away(hub, tmp_path, older):
    repository, run, reward = hub("causal"), tmp_path / "run", rewards.length(3)
    commit = repository.commit("a")
    first = learn(run, repository.name, reward)
    if older:
        as_released(run)
    repository.commit("b")
    assert learn(run, repository.name, reward).seconds == first.seconds
    repository.commit("c", other_weights=True)
    with pytest.raises(FileExistsError, match=r"saved 'a{40}', now 'c{40}'.*`revision`"):
        learn(run, repository.name, reward)
    result = learn(run, HFModel(repository.name, revision=commit), reward, budget=200)
    assert result.samples_used > first.samples_used
    assert f"revision='{commit}'" in result.export()


def test_a_stand_in_is_not_trained_again_for_a_new_readme(hub, tiny, tmp_path, monkeypatch):
    (repository := hub("encoder")).commit("a")
    reward = stand_in.StandIn(model=repository.name, label="modern", corpus="style-sample", pairs=8)
    first = learn(tmp_path / "run", tiny("causal"), reward)
    repository.commit("b")
    monkeypatch.setattr(stand_in, "fine_tune", pytest.fail)
    assert learn(tmp_path / "run", tiny("causal"), reward).seconds == first.seconds


def test_a_folders_notes_are_no_part_of_a_model_but_its_chat_template_is(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny("chat"), tmp_path / "model"))
    before = identity.fingerprint(str(folder))
    for name in ("README.md", "notes.txt", "eval_results.json", "training_args.bin"):
        (folder / name).write_text("{}")
    assert identity.fingerprint(str(folder)) == before
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert identity.fingerprint(str(folder)) != before


def ask(texts, name="a", api_key=""):
    return texts


def retrying(function):
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


class Timed:
    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)


def declared(meaning):
    (model := Counting()).stands_for = meaning
    return model


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (functools.partial(ask), functools.partial(noisy)),
        lambda: (functools.partial(ask, name="a"), functools.partial(ask, name="b")),
        lambda: (retrying(ask), retrying(noisy)),
        lambda: (retrying(rewards.length(3)), retrying(rewards.length(4))),
        lambda: (Timed(ask), Timed(noisy)),
        lambda: (retrying(Timed(ask)), retrying(Counting())),
        lambda: (retrying(len), retrying(max)),
        lambda: (declared("a"), declared("b")),
        lambda: (retrying(declared("a")), retrying(declared("b"))),
        lambda: (json.loads, __import__("pickle").loads),
    ],
)
def test_two_functions_are_told_apart_and_each_is_known_again(pair):
    (one, other), (again, _) = (map(describe, pair()) for _ in range(2))
    assert list(changes(one, other))
    assert one == again
    assert not list(changes({"function": one["function"]}, one))  # as older runs have it


def test_a_key_is_neither_saved_nor_compared(tmp_path):
    first = learn(tmp_path, functools.partial(ask, api_key="sk-one"), has("a"))
    assert (
        learn(tmp_path, functools.partial(ask, api_key="sk-two"), has("a")).seconds == first.seconds
    )
    assert "sk-one" not in str(load_run(tmp_path).params)


def test_a_cache_among_a_partials_arguments_may_fill(tmp_path):
    model = functools.partial(lambda texts, log: log.extend(texts) or texts, log=[])
    assert learn(tmp_path, model, has("a")).seconds == learn(tmp_path, model, has("a")).seconds


def test_a_function_in_a_params_file_declares_what_it_stands_for(monkeypatch):
    function, seen = Function(path="toys:echo"), []
    older = describe(function)
    for meaning in "AB":
        monkeypatch.setattr(echo, "stands_for", meaning, raising=False)
        seen.append(describe(function))
    assert list(changes(*seen)) == ["stands_for: saved 'A', now 'B'"]
    assert changes(older, seen[0]) == [": the function 'toys:echo' has changed, in `stands_for`"]


def test_the_same_tensors_in_another_format_are_the_same_model(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny("causal"), tmp_path / "model"))
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(
        tensors | {"lm_head.weight": tensors["transformer.wte.weight"]},
        folder / "pytorch_model.bin",
    )
    (folder / "model.safetensors").unlink()
    assert identity.fingerprint(str(folder)) == identity.fingerprint(tiny("causal"))
