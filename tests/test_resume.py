"""Runs that stop, fail, are killed or change, and the files that they leave."""

import errno
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, full
from kills import assert_same, torment
from toys import INPUTS, Counting, noisy, share_of

from morl_lib import SQL, HFModel, Search, load_run, optimize, rewards, sql
from morl_lib.runs.saving.storage import locked

pytestmark = pytest.mark.filterwarnings(
    "ignore:Interrupted", "ignore:Using the", "ignore:No prompt"
)


@pytest.fixture(scope="module", params=["sql", "search"])
def learn(request, tiny):
    learner = Search(tokenizer=tiny("causal"), candidates=16, finalists=3, rounds=12)
    if request.param == "sql":
        options = {"prompts": 8, "replay_capacity": 4, "conditioned": True, "learning_rate": 0.01}
        learner = SQL(policy=tiny("causal"), hidden_size=16, **options)

    def run(data=INPUTS, **changes):
        options = {"model": Counting(), "rewards": {"you": share_of("you"), "noisy": noisy}}
        options |= {"floors": {"noisy": 0.6}, "starting_prompts": ["mine"], "max_samples": 300}
        return optimize(data, **options | {"learner": learner} | changes)

    return run


@pytest.fixture(scope="module")
def alone(learn):
    """The run that nothing disturbs."""
    return learn()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*.*")}


def test_a_run_stopped_at_every_batch_ends_the_same_and_draws_nothing_twice(learn, alone, tmp_path):
    drawn, stops = 0, 0
    while True:
        result = learn(model=(model := Counting(stop_at=2)), out=tmp_path)
        drawn, stops = drawn + model.drawn, stops + 1
        assert result.samples_used == drawn
        if result.stop_reason == "max_samples":
            break
    assert stops == len(alone.history)
    assert_same(result, alone)
    assert_same(load_run(tmp_path), alone)
    assert result.history["seconds"].is_monotonic_increasing


def test_a_run_goes_on_after_an_error(learn, alone, tmp_path):
    with pytest.raises(ConnectionError):
        learn(model=Counting(5, ConnectionError), out=tmp_path)
    kept = load_run(tmp_path).samples_used
    assert_same(result := learn(model=(model := Counting()), out=tmp_path), alone)
    assert 0 < model.drawn == result.samples_used - kept


@pytest.mark.parametrize("learn", ["sql"], indirect=True)
def test_an_interrupt_among_the_updates_loses_only_its_batch(learn, alone, tmp_path, monkeypatch):
    descend = sql.Updater.descend
    updates = itertools.count()

    def interrupted(self):
        if next(updates) == 10:
            raise KeyboardInterrupt
        descend(self)

    with monkeypatch.context() as patch:
        patch.setattr(sql.Updater, "descend", interrupted)
        stopped = learn(model=(first := Counting()), out=tmp_path)
    assert stopped.stop_reason == "interrupted"
    assert_same(learn(model=(second := Counting()), out=tmp_path), alone)
    assert first.drawn + second.drawn == alone.samples_used + 8 * 4


@pytest.mark.parametrize("learner", ["sql", *full("search")])
def test_killed_runs_end_as_if_left_alone(tiny, tmp_path, learner):
    assert torment(tmp_path, learner, kills=2)["kills"] == 2


def test_a_larger_budget_goes_on_whenever_it_is_raised(learn, tmp_path):
    first = learn(out=tmp_path / "late")
    late = learn(model=(model := Counting()), max_samples=600, out=tmp_path / "late")
    assert 550 < late.samples_used == first.samples_used + model.drawn <= 600
    assert late.outputs[: first.samples_used].equals(first.outputs)
    assert late.history.query("step > 0")["step"].is_monotonic_increasing
    assert late.history.query("split == 'validation'")["step"].max() > first.history["step"].max()
    assert load_run(tmp_path / "late").provenance["budgets"] == [300, 600]

    for budget, stop_at in [(300, 3), (600, 14), (600, None)]:
        early = learn(model=Counting(stop_at), max_samples=budget, out=tmp_path / "early")
    assert_same(early, late)

    with pytest.warns(UserWarning, match="adds too few"):
        assert_same(learn(max_samples=601, out=tmp_path / "late"), late)
    shutil.rmtree(tmp_path / "late" / "resume")
    with pytest.raises(FileExistsError, match="`resume` is gone"):
        learn(max_samples=900, out=tmp_path / "late")


@pytest.mark.parametrize("stop_at", [3, None], ids=["partial", "finished"])
def test_any_other_change_is_refused_unless_it_overwrites(learn, tmp_path, stop_at):
    learn(model=Counting(stop_at), out=tmp_path)
    (tmp_path / "prompt.py").write_text("mine")
    before = files(tmp_path)
    for change, shown in [
        ({"seed": 1, "max_samples": 900}, "seed: saved 0, now 1$"),
        ({"rewards": {"noisy": noisy, "you": share_of("you")}}, "reward order: saved"),
        ({"data": [*INPUTS, "one more"]}, r"data\.train: saved"),
        ({"model": lambda texts: texts}, r"model\.function: saved 'Counting'"),
    ]:
        with pytest.raises(FileExistsError, match=shown):
            learn(out=tmp_path, **change)
    assert files(tmp_path) == before
    assert_same(learn(out=tmp_path, seed=1, overwrite=True), learn(seed=1))
    assert (tmp_path / "prompt.py").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:The budget ended before any validation")
@pytest.mark.parametrize("budget", [560, 240, 180])
def test_an_unfinished_run_goes_on_within_a_lower_budget(learn, tmp_path, budget):
    def interrupt(history):
        if history["samples_used"].max() > 200:
            raise KeyboardInterrupt

    stopped = learn(out=tmp_path, max_samples=900, callback=interrupt)
    result = learn(out=tmp_path, max_samples=budget)
    assert result.stop_reason == "max_samples"
    assert result.outputs[: len(stopped.outputs)].equals(stopped.outputs)
    assert 0.85 * budget < result.samples_used <= max(budget, stopped.samples_used)
    assert learn(out=tmp_path, max_samples=budget).seconds == result.seconds
    with pytest.raises(FileExistsError, match=f"max_samples: saved {budget}, now 170"):
        learn(out=tmp_path, max_samples=170)


def test_a_model_is_known_by_its_contents(tiny, tmp_path):
    model = Path(shutil.copytree(tiny("causal"), tmp_path / "model"))
    learner = Search(shortlist=None, candidates=16, scouts=0)
    task = {"model": HFModel(model), "rewards": {"a": rewards.length(3)}, "learner": learner}
    task |= {"max_samples": 80, "out": tmp_path / "run"}
    first = optimize(INPUTS, **task)
    (weights := model / "model.safetensors").touch()
    assert optimize(INPUTS, **task).seconds == first.seconds
    weights.write_bytes(weights.read_bytes()[:-4] + bytes([1, 2, 3, 4]))
    with pytest.raises(FileExistsError, match=r"models\.task\.revision: saved"):
        optimize(INPUTS, **task)


@pytest.mark.parametrize("learn", ["sql"], indirect=True)
def test_only_the_machine_that_trains_must_have_the_same_precision(learn, tmp_path):
    learn(out=tmp_path)
    path = tmp_path / "resume/progress.json"
    path.write_text(path.read_text().replace("float32", "bfloat16"))
    assert learn(out=tmp_path).stop_reason == "max_samples"
    with pytest.raises(FileExistsError, match="precision: saved 'bfloat16', now 'float32'"):
        learn(out=tmp_path, max_samples=600)
    path.write_text("{damaged")
    assert learn(out=tmp_path, max_samples=600).samples_used > 300


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("suffix", ["safetensors", "parquet"])
def test_a_damaged_checkpoint_falls_back_on_the_one_before(learn, alone, tmp_path, suffix):
    learn(model=Counting(6), out=tmp_path, checkpoint_seconds=0)
    flip_a_bit(newest := max(tmp_path.glob(f"resume/*.{suffix}")))
    with pytest.warns(UserWarning, match=f"{newest.name} is damaged. Resuming from the previous"):
        assert_same(learn(out=tmp_path), alone)


def test_with_no_whole_checkpoint_nothing_is_touched(learn, tmp_path):
    learn(model=Counting(6), out=tmp_path, checkpoint_seconds=0)
    min(tmp_path.glob("resume/*.parquet")).unlink()
    before = files(tmp_path)
    with pytest.raises(ValueError, match=r"parquet is missing\. No earlier checkpoint is intact"):
        learn(out=tmp_path)
    assert files(tmp_path) == before


def test_a_full_disk_is_named_and_the_run_goes_on_later(learn, alone, tmp_path, monkeypatch):
    write, room = Path.write_bytes, iter(range(12))

    def until_full(path, data):
        if next(room, None) is None:
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        with pytest.raises(OSError, match=r"disk or quota is full, so .*resume") as caught:
            learn(out=tmp_path, checkpoint_seconds=0)
    assert caught.value.result.samples_used > 0
    assert_same(result := learn(model=(model := Counting()), out=tmp_path), alone)
    assert model.drawn < result.samples_used


@pytest.mark.parametrize("learn", ["search"], indirect=True)
def test_a_lock_keeps_others_out_and_dies_with_its_holder(learn, tmp_path):
    def intrude(history):
        if len(history) == 1:
            with pytest.raises(BlockingIOError, match="another process is running it"):
                learn(out=tmp_path, overwrite=True)

    learn(out=tmp_path, callback=intrude)
    hold = "import filelock, sys\nwith filelock.FileLock(sys.argv[1]): input('held\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / ".lock"], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(BlockingIOError), locked(tmp_path, wait=0):
            pass
        holder.kill()
    assert learn(out=tmp_path, max_samples=600).samples_used > 300


def test_a_save_writes_only_the_new_outputs(learn, tmp_path):
    learn(out=tmp_path, max_samples=1500, checkpoint_seconds=0)
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("resume/*.parquet"))]
    assert len(sizes) > 30
    assert max(sizes[-10:]) < 1.2 * max(sizes[:10])
    assert len(list(tmp_path.glob("resume/*.safetensors"))) == 2


FORMAT_1 = ROOT / "tests" / "format1"


@pytest.mark.parametrize("learner", ["sql", "search"])
def test_format_1_opens_whole(learner):
    """Never make these runs again: every later version must open them as they are."""
    result = load_run(FORMAT_1 / learner)
    summary = json.loads((FORMAT_1 / learner / "result.json").read_bytes())
    assert result.best_prompt == summary["best_prompt"]
    assert result.best_prompt in set(result.front["prompt"])
    assert len(result.outputs) == result.history["samples_used"].max() == summary["samples_used"]
    assert result.outputs["noisy"].tolist() == noisy(result.outputs["output"], None, None)


@pytest.mark.parametrize("learn", ["sql"], indirect=True)
def test_format_1_names_the_tensors_of_a_policy(learn):
    """The stored runs hold no weights."""
    assert set(learn().checkpoint) == {
        "0.weight",
        "0.bias",
        "2.weight",
        "2.bias",
        "tokens",
        "scale",
    }


def test_format_1_is_finished_whatever_options_came_later(tmp_path):
    old = load_run(shutil.copytree(FORMAT_1 / "sql", tmp_path / "run"))
    assert "repeats" not in (tmp_path / "run/params.json").read_text()
    task = {"model": Counting(), "rewards": {"you": share_of("you"), "noisy": noisy}}
    learner = SQL(**old.params["sql"])
    result = optimize(INPUTS, **task, learner=learner, max_samples=48, out=tmp_path / "run")
    assert (result.best_prompt, task["model"].drawn) == (old.best_prompt, 0)


def test_format_1_goes_on_from_its_checkpoint(tmp_path):
    old = load_run(shutil.copytree(FORMAT_1 / "search", tmp_path / "run"))
    task = {"model": Counting(), "rewards": {"you": share_of("you"), "noisy": noisy}}
    learner = Search(**old.params["search"])
    result = optimize(INPUTS, **task, learner=learner, max_samples=200, out=tmp_path / "run")
    assert 0 < task["model"].drawn == result.samples_used - old.samples_used


def test_format_1_keeps_its_result_if_a_raise_is_too_small_to_validate_anew(tmp_path):
    old = load_run(shutil.copytree(FORMAT_1 / "search", tmp_path / "run"))
    task = {"model": Counting(), "rewards": {"you": share_of("you"), "noisy": noisy}}
    task |= {"learner": Search(**old.params["search"]), "out": tmp_path / "run"}
    with pytest.warns(UserWarning, match="adds too few"):
        result = optimize(INPUTS, **task, max_samples=old.params["max_samples"] + 1)
    assert (result.best_prompt, task["model"].drawn) == (old.best_prompt, 0)
    assert set(result.validated["prompt"]) == set(old.validated["prompt"])


@pytest.mark.parametrize("name", ["result.json", "scores.parquet", "checkpoint.safetensors"])
def test_a_damaged_result_is_named(tmp_path, name):
    shutil.copytree(FORMAT_1 / "sql", tmp_path / "run")
    (tmp_path / "run" / name).write_bytes(b"{cut short")
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load_run(tmp_path / "run")


def test_a_newer_format_is_not_continued(learn, tmp_path):
    (tmp_path / "params.json").write_text('{"format_version": 3}')
    with pytest.raises(ValueError, match="is in format 3, and this version reads 1 to 2"):
        learn(out=tmp_path)


@pytest.mark.parametrize("learn", ["sql"], indirect=True)
def test_an_unfinished_run_in_int8_is_carried_over(learn, tmp_path):
    stopped = learn(model=Counting(5), out=tmp_path)
    path = tmp_path / "resume/progress.json"
    path.write_text(path.read_text().replace("float32", "int8"))
    result = learn(out=tmp_path)
    assert result.outputs[: len(stopped.outputs)].equals(stopped.outputs)
    later = result.history[len(stopped.history) :].query("split == 'validation' and step == 0")
    assert stopped.best_prompt in set(later["prompt"])
    assert result.stop_reason == "max_samples"
