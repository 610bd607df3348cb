"""What the trials so far say about drafts, tried or not."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # which imports `sparse` on first use

from morl_lib.optimizer.compose.drafts import Draft, Feature
from morl_lib.optimizer.racing import one_hot

# How much each kind of effect is expected to vary, against the noise of one trial.
SPREADS = {
    "row": 1.5,
    "noise": 0.5,  # of sampling, which the drafts of one rung share on a row
    "instruction": 0.5,
    "examples": 1.0,  # of having any
    "nearest": 1.0,
    "count": 0.25,
    "layout": 0.4,
    "order": 0.3,
    "expansion": 0.7,
    "token": 0.15,
    "example": 0.15,
    "last": 0.1,
    "draft": 0.2,  # what its parts do not explain
}
LEAST_NOISE = 0.02
TOLERANCE = 1e-9  # of the solver


class Estimates:
    """A ridge regression of each trial's `targets` on its draft's parts, its row and its noise.

    So drafts that met different rows can be compared, and a lucky one is shrunk toward its kin.
    A fit takes time in proportion to the trials.
    """

    def __init__(self, targets: int) -> None:
        self.usual_expansion = 0.0
        self.numbers: dict[Draft, int] = {}
        self.columns: dict[Feature, int] = {}
        self.cells: list[tuple[int, int, float]] = []  # a draft's number, a column and its value
        self.trials = np.empty((0, 3), int)  # the numbers of each one's draft, row and noise
        self.values = np.empty((0, targets))
        self.effects = np.zeros((0, targets))
        self.level = np.zeros(targets)  # on an average row
        self.noise = np.full(targets, LEAST_NOISE)

    def features(self, draft: Draft) -> dict[Feature, float]:
        return draft.features(self.usual_expansion)

    def add(self, drafts: Sequence[Draft], rows: Any, noises: Any, values: np.ndarray) -> None:
        """Add trials, each with its draft, row, noise and `values`, and fit again."""
        for draft in drafts:
            if draft not in self.numbers:
                self.numbers[draft] = len(self.numbers)
                for feature, value in (self.features(draft) | {("draft", draft): 1}).items():
                    column = self.columns.setdefault(feature, len(self.columns))
                    self.cells.append((self.numbers[draft], column, value))
        first_noise = self.trials[:, 2].max(initial=-1) + 1
        noises = np.full(len(drafts), -1) if noises is None else first_noise + noises
        numbers = [self.numbers[draft] for draft in drafts]
        self.trials = np.vstack([self.trials, np.column_stack([numbers, rows, noises])])
        self.values = np.vstack([self.values, values])
        self.fit()

    def fit(self) -> None:
        numbers, columns, values = np.array(self.cells).T
        parts = scipy.sparse.csr_array((values, (numbers.astype(int), columns.astype(int))))
        drafts, rows, noises = (one_hot(groups) for groups in self.trials.T)
        met = scipy.sparse.hstack([drafts, rows, noises], format="csr")
        others = rows.shape[1] + noises.shape[1]
        expand = scipy.sparse.block_diag([parts, scipy.sparse.eye_array(others)], format="csr")
        spreads = [SPREADS[feature[0]] for feature in self.columns]
        spreads += [SPREADS["row"]] * rows.shape[1] + [SPREADS["noise"]] * noises.shape[1]
        centred = self.values - self.values.mean(0)
        effects = solve_ridge(met, expand, np.array(spreads) ** -2, centred)

        self.effects = effects[: len(self.columns)]
        row_effects = effects[len(self.columns) :][: rows.shape[1]]
        self.level = self.values.mean(0) + row_effects[np.unique(self.trials[:, 1])].mean(0)
        self.noise = (centred - met @ (expand @ effects)).std(0).clip(min=LEAST_NOISE)
        self.tried = self.level + parts @ self.effects
        self.counts = np.bincount(self.trials[:, 0])
        # A part's effect is only as well known as those of the drafts that have it.
        self.evidence = parts.power(2).T @ (1 / (1 / self.counts + SPREADS["draft"] ** 2))

    def count(self, draft: Draft) -> int:
        """How many trials a draft has had."""
        return int(self.counts[self.numbers[draft]]) if draft in self.numbers else 0

    def predict(self, drafts: Sequence[Draft]) -> np.ndarray:
        """The estimated targets, `[drafts, targets]`."""
        return np.array([self.predict_one(draft) for draft in drafts])

    def predict_one(self, draft: Draft, features: dict[Feature, float] | None = None) -> np.ndarray:
        if draft in self.numbers:
            return np.asarray(self.tried[self.numbers[draft]])
        features = features or self.features(draft)
        known = [feature for feature in features if feature in self.columns]
        weights = np.array([features[feature] for feature in known])
        return np.asarray(self.level + weights @ self.effects[[self.columns[f] for f in known]])

    def sample(self, drafts: Sequence[Draft], rng: np.random.Generator) -> np.ndarray:
        """The estimates under one draw of the parts' effects, for Thompson sampling."""
        errors: dict[Feature, float] = {}
        sampled = []
        for draft in drafts:
            features = self.features(draft)
            for feature in features:
                if feature not in errors:
                    errors[feature] = rng.normal() / self.precision(feature) ** 0.5
            error = sum(value * errors[feature] for feature, value in features.items())
            sampled.append(self.predict_one(draft, features) + error * self.noise)
        return np.array(sampled)

    def precision(self, feature: Feature) -> float:
        """The posterior precision of a feature's effect."""
        evidence = self.evidence[self.columns[feature]] if feature in self.columns else 0
        return float(SPREADS[feature[0]] ** -2 + evidence)


def solve_ridge(met: Any, expand: Any, penalties: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Ridge regression on `met @ expand`, by conjugate gradients, which never form that matrix."""
    gram = (met.T @ met).tocsr()
    collect = expand.T.tocsr()
    diagonal = collect.power(2) @ gram.diagonal() + penalties
    system = scipy.sparse.linalg.LinearOperator(
        (len(penalties), len(penalties)),
        lambda effects: collect @ (gram @ (expand @ effects)) + penalties * effects,
    )
    options = {"M": scipy.sparse.diags_array(1 / diagonal), "rtol": TOLERANCE}
    moments = collect @ (met.T @ targets)
    return np.column_stack([scipy.sparse.linalg.cg(system, m, **options)[0] for m in moments.T])
