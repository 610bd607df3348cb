"""Kill runs with SIGKILL at random moments, and compare their ends with undisturbed runs.

python tests/kills.py --kills 50
"""

import argparse
import multiprocessing
import os
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd
import torch

from morl_lib import load_run
from morl_lib.runs.saving.checkpoints import Checkpoints
from morl_lib.study.study import Study

SMALL = ["max_samples=400", "checkpoint_seconds=0"]
MOMENTS = ["first batch, and then a save", "first batch"] * 2 + ["start"]
PROCESSES = multiprocessing.get_context("forkserver")  # each starts with its imports done
PROCESSES.set_forkserver_preload(["morl_lib.study.study", "transformers.modeling_utils"])


def assert_same(one, other):
    """In all but the clock."""
    assert (one.best_prompt, one.best_step) == (other.best_prompt, other.best_step)
    assert (one.samples_used, one.stop_reason) == (other.samples_used, other.stop_reason)
    pd.testing.assert_frame_equal(one.outputs, other.outputs, check_exact=True, check_like=True)
    histories = (result.history.drop(columns="seconds") for result in (one, other))
    pd.testing.assert_frame_equal(*histories, check_exact=True)
    torch.testing.assert_close(one.checkpoint or {}, other.checkpoint or {}, rtol=0, atol=0)


def train(profile, overrides, out, learner, training):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # progress bars
    study = Study.open(profile, out, overrides)
    run = study.run(next(iter(study.profile.tasks)), "product", 0, learner)
    study.train(run, callback=lambda _: training.send(None))


def is_saving(out):
    return any(out.glob("*/*/*/.writing-*")) or any(out.glob("*/*/*/resume/.writing-*"))


def attempt(profile, overrides, out, learner, moment=None, delay=None):
    """Train, and kill the run `delay` seconds after a `moment`. True if it finished first."""
    news, training = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=train, args=(profile, overrides, out, learner, training))
    process.start()
    while moment != "start" and process.is_alive() and not news.poll(0.01):
        pass
    process.join(delay)
    while moment == "first batch, and then a save" and process.is_alive() and not is_saving(out):
        pass
    process.kill()
    process.join()
    assert process.exitcode in (0, -9), f"The run in {out} failed."
    return process.exitcode == 0


def result_in(out):
    [marker] = out.rglob("result.json")
    return load_run(marker.parent)


def saved_rows(out):
    """The history in the last checkpoint."""
    saved = [Checkpoints(folder).load() for folder in out.glob("*/*/seed0")]
    return [row for _, rows in filter(None, saved) for row in rows]


def torment(folder, learner, kills, profile="tiny", overrides=SMALL):
    """Returns counts, and raises if a run ends differently or repeats work that it had saved."""
    attempt(profile, overrides, folder / "alone", learner)
    alone, rng, counts = result_in(folder / "alone"), random.Random(0), Counter()
    while counts["kills"] < kills:
        place, clocks = (profile, overrides, out := folder / str(counts["runs"]), learner), set()
        while counts["kills"] < kills:
            moment = MOMENTS[counts["kills"] % len(MOMENTS)]
            if attempt(*place, moment, delay=rng.uniform(0, alone.seconds / 4)):
                break
            counts.update({"kills": 1, "in a save": is_saving(out)})
            copy = shutil.copytree(out, folder / f"copy{counts['kills']}")  # loading tidies up
            clocks |= {row["seconds"] for row in saved_rows(copy)}
        else:
            assert attempt(*place)
        assert_same(result := result_in(out), alone)
        assert clocks <= set(result.history["seconds"])
        assert not is_saving(out)
        counts["runs"] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="half of them for each learner")
    parser.add_argument("--profile", default="tiny")
    parser.add_argument("--set", action="append", default=[], help="as for `morl study`")
    args = parser.parse_args()
    for learner in ("sql", "search"):
        with tempfile.TemporaryDirectory() as folder:
            counts = torment(Path(folder), learner, args.kills // 2, args.profile, SMALL + args.set)
        print(f"{learner}: {dict(counts)}. Every run ended as the undisturbed one did.")
