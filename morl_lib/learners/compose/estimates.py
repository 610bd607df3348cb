"""What the outputs so far say about drafts, tried or not, and about inputs."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy  # which imports `sparse` on first use

from morl_lib.learners.compose.drafts import Draft, Feature

# How much each kind of effect is expected to vary, against the noise of one output.
SPREADS = {"row": 1.5, "noise": 0.5, "instruction": 0.5, "examples": 1.0, "count": 0.15}
SPREADS |= {"layout": 0.3, "token": 0.15, "example": 0.15, "last": 0.1, "draft": 0.2}


class Estimates:
    """A ridge regression of each output's `targets` on its draft's parts, its row and its noise.

    So drafts that met different rows can be compared, and a lucky one is shrunk toward its kin.
    """

    def __init__(
        self, outputs: pd.DataFrame, drafts: dict[str, Draft], targets: list[str], greedy: bool
    ) -> None:
        self.columns: dict[Feature, int] = {}
        which, prompts = outputs["prompt"].factorize()
        of_drafts = [self.parts(drafts[prompt]) for prompt in prompts]
        of_outputs = [
            [*of_drafts[draft], ("row", row), *([] if greedy else [("noise", step, row)])]
            for draft, row, step in zip(which, outputs["row"], outputs["step"], strict=True)
        ]
        places = [
            [self.columns.setdefault(f, len(self.columns)) for f in row] for row in of_outputs
        ]
        ends = np.cumsum([0, *map(len, places)])
        design = scipy.sparse.csr_array((np.ones(ends[-1]), np.concatenate(places), ends))
        spreads = np.array([SPREADS[feature[0]] for feature in self.columns])

        values = outputs[targets].to_numpy(dtype=float)
        centred = values - values.mean(0)
        gram = (design.T @ design + scipy.sparse.diags_array(spreads**-2)).tocsc()
        self.effects = scipy.sparse.linalg.splu(gram, permc_spec="MMD_AT_PLUS_A").solve(
            design.T @ centred
        )
        rows = [place for feature, place in self.columns.items() if feature[0] == "row"]
        self.level = values.mean(0) + self.effects[rows].mean(0)  # on an average row
        self.noise = (centred - design @ self.effects).std(0).clip(min=0.02)

        # A part's effect is only as well known as those of the drafts that have it.
        self.evidence: Counter[Feature] = Counter()
        for parts, count in zip(of_drafts, np.bincount(which), strict=True):
            self.evidence.update(dict.fromkeys(parts[:-1], 1 / (1 / count + SPREADS["draft"] ** 2)))
            self.evidence[parts[-1]] = count

    def parts(self, draft: Draft) -> list[Feature]:
        return [*draft.features(), ("draft", draft)]

    def effect(self, feature: Feature) -> np.ndarray:
        place = self.columns.get(feature)
        return np.zeros(len(self.level)) if place is None else self.effects[place]

    def predict(self, drafts: Sequence[Draft]) -> np.ndarray:
        """`[drafts, targets]`."""
        return np.array([self.level + sum(map(self.effect, self.parts(d))) for d in drafts])

    def sample(self, drafts: Sequence[Draft], rng: np.random.Generator) -> np.ndarray:
        """The same under one draw of the parts' errors, as Thompson sampling takes them."""
        errors: dict[Feature, float] = {}
        for feature in (feature for draft in drafts for feature in draft.features()):
            if feature not in errors:
                precision = SPREADS[feature[0]] ** -2 + self.evidence[feature]
                errors[feature] = rng.normal() / precision**0.5
        totals = np.array([sum(errors[f] for f in draft.features()) for draft in drafts])
        return self.predict(drafts) + totals[:, None] * self.noise


def row_weights(outputs: pd.DataFrame, rows: pd.Series) -> np.ndarray:
    """How much prompts have differed on each row. One that all pass, or all fail, says little."""
    by_row = outputs.groupby("row")["value"]
    counts, variances = by_row.size().reindex(rows, fill_value=0), by_row.var(ddof=0)
    usual = max(variances.mean(), 1e-6) if len(outputs) else 1.0
    shrunk = (counts * variances.reindex(rows, fill_value=0).astype(float) + 3 * usual) / (
        counts + 3
    )
    return np.asarray(shrunk, dtype=float)
