import numpy as np
import pytest
from scipy import stats

from morl_lib.runs.intervals import difference, ratio


def test_the_interval_is_paired_and_covers_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(40):
        ease = rng.exponential(size=200)
        _, low, high, _ = ratio(1.2 * ease * rng.uniform(0.8, 1.2, 200), ease)
        assert high - low < 0.1  # unpaired, it would be about 0.5
        covered += low < 1.2 < high
    assert covered >= 35


def test_a_rival_that_scores_nothing_or_one_input_gives_no_interval():
    assert np.isnan(ratio(np.zeros(5), np.zeros(5))).all()
    assert ratio(np.ones(1), np.ones(1))[0] == 1


@pytest.mark.parametrize("rival", [slice(None), 0], ids=["seeds", "fixed"])
@pytest.mark.parametrize(("seed_spread", "input_spread"), [(5, 0), (0, 20), (2, 10)])
def test_a_difference_covers_the_truth_whichever_luck_matters(seed_spread, input_spread, rival):
    rng = np.random.default_rng(0)

    def method(mean, ease, spread):
        luck = rng.normal(0, spread, (3, 1)) + rng.normal(0, input_spread, 50)
        return mean + ease + luck + rng.normal(size=(3, 50))

    def trial(ease):
        theirs = method(0, ease, seed_spread * (rival != 0))[rival]
        return difference(method(3, ease, seed_spread), theirs)

    _, low, high, _ = np.array(list(map(trial, rng.normal(0, 100, (1000, 50))))).T
    assert 0.92 <= np.mean((low < 3) & (high > 3)) <= 0.97
    assert np.median(high - low) < 25  # unpaired, it would be about 80


def test_a_difference_is_the_textbook_one_when_one_kind_of_luck_is_absent():
    ours, theirs = np.array([5.0, 7, 12]), np.array([1.0, 2, 4])
    paired = stats.ttest_rel(ours, theirs).confidence_interval()
    p_lower = stats.ttest_rel(ours, theirs, alternative="less").pvalue
    assert difference(ours, theirs) == pytest.approx((17 / 3, *paired, p_lower))
    welch = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    seeds = (np.repeat(side[:, None], 4, axis=1) for side in (ours, theirs))
    assert difference(*seeds)[:3] == pytest.approx((17 / 3, *welch))


def test_one_seed_gives_a_difference_and_no_interval():
    estimate = difference(np.array([[5.0, 7, 12]]), np.zeros(3))
    assert estimate.text("+.1f", " to ") == "+8.0"
