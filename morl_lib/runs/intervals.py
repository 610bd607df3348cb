"""95% intervals for comparing two methods that were scored on the same inputs."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy  # which imports `stats` on first use

BATCH = 100  # resamples at a time, which then stay in the processor's cache


class Estimate(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan
    p_lower: float = np.nan
    """For a difference, the one-sided p-value: how often chance alone gives one this low."""

    def text(self, form: str, between: str) -> str:
        if not np.isfinite(self.value):
            return "undefined"
        if not np.isfinite(self.low + self.high):
            return f"{self.value:{form}}"
        return f"{self.value:{form}} ({self.low:{form}}{between}{self.high:{form}})"


def ratio(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """The ratio of two means `[inputs]`, with a paired bootstrap interval over the inputs."""

    def of_means(a: np.ndarray, b: np.ndarray, axis: int = -1) -> Any:
        return a.mean(axis) / b.mean(axis)

    with warnings.catch_warnings(action="ignore"):  # a mean of 0 gives NaN
        if len(ours) < 2:
            return Estimate(of_means(ours, theirs))
        draws = scipy.stats.bootstrap(
            (ours, theirs), of_means, paired=True, method="percentile", batch=BATCH, rng=0
        )
        return Estimate(of_means(ours, theirs), *draws.confidence_interval)


def difference(ours: np.ndarray, theirs: np.ndarray, clusters: Any = None) -> Estimate:
    """The difference of two means, with a t interval over both seeds and inputs.

    Each is `[seeds, inputs]`, or `[inputs]` for a fixed prompt. The variances of the paired inputs
    and of each side's seeds add up, with Satterthwaite's degrees of freedom. A bootstrap of three
    seeds would be far too narrow.

    Inputs with the same label in `clusters` are copies of one row. Each counts in the mean, but
    together they are one piece of evidence.
    """
    by_input = np.atleast_2d(ours).mean(0) - np.atleast_2d(theirs).mean(0)
    value = by_input.mean()
    if clusters is not None:
        _, cluster = np.unique(np.asarray(clusters, str), return_inverse=True)
        by_input = np.bincount(cluster, by_input - value) * (cluster.max() + 1) / len(by_input)
    sources = [by_input, *(side.mean(1) for side in (ours, theirs) if side.ndim == 2)]
    sizes = np.array(list(map(len, sources)))
    if sizes.min() < 2:
        return Estimate(value)
    variances = np.array([source.var(ddof=1) for source in sources]) / sizes
    total = variances.sum()
    freedom = 1 / ((variances / total) ** 2 / (sizes - 1)).sum() if total else 1
    return t_interval(value, total**0.5, freedom)


def t_interval(value: float, error: float, freedom: float) -> Estimate:
    """The interval of a difference with a standard `error` and degrees of `freedom`."""
    if not error:
        return Estimate(value, value, value, float(value >= 0))
    noise = scipy.stats.t(freedom, scale=error)
    low, high = noise.interval(0.95)
    return Estimate(value, value + low, value + high, noise.cdf(value))
