"""Time the saving of a run: as a share of a real one, and after histories of many lengths."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from morl_lib.run import training
from morl_lib.run.checkpoints import Checkpoints
from morl_lib.run.training import Training
from morl_lib.study.study import Study

seconds: dict[str, list[float]] = defaultdict(list)


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        start = time.perf_counter()
        value = function(*args)
        seconds[function.__name__].append(time.perf_counter() - start)
        return value

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="cpu")
    parser.add_argument("--task", default="style")
    parser.add_argument("--learner", default="sql")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="keep the run in this study folder")
    args = parser.parse_args()
    for owner, name in [(Training, "note"), (Training, "save"), (training, "save_run")]:
        setattr(owner, name, timed(getattr(owner, name)))

    with tempfile.TemporaryDirectory() as scratch:
        study = Study.open(args.profile, args.out or scratch)
        result = study.train(run := study.run(args.task, "product", args.seed, args.learner))
        total = sum(map(sum, seconds.values()))
        print(f"{run}: {len(seconds['save'])} saves took {total:.2f} s of {result.seconds:.0f} s,")
        print(f"or {total / result.seconds:.2%}, with the final result.")

        saved = Checkpoints(study.path(run)).load()
        assert saved
        (state, entries), checkpoints = saved, Checkpoints(Path(scratch) / "long")
        for steps in (100, 1000, 10_000):
            checkpoints.save(state, entries[:1] * steps)
            for more in range(10, 60, 10):
                timed(checkpoints.save)(state, entries[:1] * (steps + more))
            print(
                f"After {steps} steps a save takes {statistics.median(seconds['save'][-5:]):.3f} s."
            )


if __name__ == "__main__":
    main()
