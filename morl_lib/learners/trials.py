"""What a learner that is a plain function is given, to spend its budget through."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.base.settings import check_integer, check_texts
from morl_lib.learners.journal import Journal


class Trials:
    """What a learner's function is given. A *trial* is one prompt on one input.

    Attributes:
        left: The outputs that it may still ask for.
        task: The model, rewards and template.
        goal: The method and the floors.
        train: The inputs, as a table with `input` and perhaps `reference`.
        starting_prompts: The user's, or after a raised budget the earlier finalists.
        rng: The only source of chance with which a run can resume.
    """

    def __init__(self, journal: Journal, left: int, starts: list[str], seed: list[int]) -> None:
        job, self._journal = journal.job, journal
        self.left, self.starting_prompts = left, list(starts)
        self.task, self.goal, self.train = job.task, job.goal, job.train.reset_index(drop=True)
        self.rng = np.random.default_rng(seed)

    @property
    def outputs(self) -> pd.DataFrame:
        """Every output so far: its rewards, `value`, `position` in `train`, and call as `step`."""
        return self._journal.outputs()

    def score(
        self, prompts: Iterable[str], rows: int | Sequence[int], samples: int = 1
    ) -> pd.DataFrame:
        """Each prompt's mean rewards, the method's `value`, and the floors' `shortfall`.

        All meet the same rows under the same noise. `rows` is a count, of the next in a shuffled
        order, or a list of positions in `train`.
        """
        journal, name = self._journal, self._journal.name
        prompts = check_texts(f"the prompts of the learner {name!r}", prompts)
        samples = check_integer(f"`samples` of the learner {name!r}", samples, 1)
        if isinstance(rows, Iterable):
            rows = [check_integer(f"A row of the learner {name!r}", row, 0) for row in rows]
            count = len(rows)
        else:
            count = check_integer(f"`rows` of the learner {name!r}", rows, 1)
        if not (cost := len(prompts) * count * samples):
            raise ValueError(f"The learner {name!r} asked to score no prompts, or no rows.")
        if isinstance(rows, list) and max(rows) >= len(self.train):
            raise ValueError(
                f"The learner {name!r} asked for row {max(rows)} of {len(self.train)}."
            )
        self._spend(cost)
        places = rows if isinstance(rows, list) else [journal.order.next() for _ in range(count)]
        return journal.score(prompts, places, samples)

    def remember(self, ask: Callable[[], Any], cost: int = 0) -> Any:
        """What `ask()` returns, as JSON holds it. On resuming that is read back, and not asked.

        A `cost` counts as that many outputs, for an answer that takes the task model's time.
        """
        self._spend(check_integer("`cost`", cost, 0))
        self._journal.unscored += cost
        return self._journal.remember(ask)

    def _spend(self, cost: int) -> None:
        if cost > self.left:
            raise ValueError(
                f"The learner {self._journal.name!r} asked for {cost:,} outputs, but its budget "
                f"has {self.left:,} left. Check `trials.left` before each call."
            )
        self.left -= cost
