"""95% intervals for mean rewards, and for comparing methods that met the same inputs."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy  # which imports `stats` on first use

BATCH = 100  # resamples at a time, which then stay in the processor's cache
SIGN_FLIPS = 2000  # on up to ten rows, these are all the possible ones
TAIL = 0.025  # the chance of a miss on each side of an interval
UNCERTAINTY = ("_se", "_low", "_high")  # after a mean's name: its standard error and 95% interval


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


def bounded_mean(
    values: np.ndarray, least: float = 0, copies: np.ndarray | None = None
) -> Estimate:
    """The mean of values from `least` to 1, with an interval that covers it on few rows too.

    Each end comes from a Bayesian bootstrap with one more row, at that end of the range, since a
    small sample may have missed a rare failure or success. For values of 0 and 1 this is the
    Clopper-Pearson interval, and on many rows it approaches the t interval.

    A row with several `copies` counts that often in the mean, but is one piece of evidence.
    """
    copies = np.ones(len(values)) if copies is None else copies
    mean = np.average(values, weights=copies)
    effective = copies * copies.sum() / (copies**2).sum()  # they sum to the effective sample size
    weights = np.append(effective, 1)
    low = quantile_of_mean(np.append(values, least), weights, TAIL)
    high = quantile_of_mean(np.append(values, 1), weights, 1 - TAIL)
    return Estimate(mean, min(low, mean), max(high, mean))


def quantile_of_mean(values: np.ndarray, weights: np.ndarray, level: float) -> float:
    """A quantile of the mean under Dirichlet(`weights`), by the Beta with its mean and variance."""
    lowest = values.min()
    span = values.max() - lowest
    if not span:
        return float(lowest)
    scaled = (values - lowest) / span
    mean = np.average(scaled, weights=weights)
    variance = np.average((scaled - mean) ** 2, weights=weights) / (weights.sum() + 1)
    size = mean * (1 - mean) / variance - 1
    return float(lowest + span * scipy.special.betaincinv(mean * size, (1 - mean) * size, level))


def may_be_luck(gains: np.ndarray) -> bool:
    """Whether random signs would too often give the rows' `gains` a sum as high as theirs."""
    if len(gains) < 2:
        return True
    test = scipy.stats.permutation_test(
        (gains,),
        np.sum,
        permutation_type="samples",
        alternative="greater",
        n_resamples=SIGN_FLIPS,
        batch=BATCH,
        rng=0,
    )
    return bool(test.pvalue > TAIL)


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


def difference(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """The difference of two means, with a t interval over both seeds and inputs.

    Each is `[seeds, inputs]`, or `[inputs]` for a fixed prompt. The variances of the paired inputs
    and of each side's seeds add up, with Satterthwaite's degrees of freedom. A bootstrap of three
    seeds would be far too narrow.
    """
    by_input = np.atleast_2d(ours).mean(0) - np.atleast_2d(theirs).mean(0)
    value = by_input.mean()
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
    low, high = noise.interval(1 - 2 * TAIL)
    return Estimate(value, value + low, value + high, noise.cdf(value))
