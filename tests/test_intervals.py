import numpy as np
import pytest
from scipy import stats

from morl_lib.runs.intervals import bounded_mean, difference, may_be_luck, ratio

# How to draw scores, and their true mean.
TRUTHS = {
    "85% right": (lambda rng, size: 1.0 * (rng.random(size) < 0.85), 0.85),
    "half right": (lambda rng, size: 1.0 * (rng.random(size) < 0.5), 0.5),
    "3% right": (lambda rng, size: 1.0 * (rng.random(size) < 0.03), 0.03),
    "rare failures": (lambda rng, size: 0.9 * (rng.random(size) < 0.9), 0.81),
    "rare successes": (lambda rng, size: rng.choice([0.1, 1], size, p=[0.9, 0.1]), 0.19),
    "skewed": (lambda rng, size: rng.beta(0.2, 3.8, size), 0.05),
    "uniform": (lambda rng, size: rng.random(size), 0.5),
    "narrow": (lambda rng, size: rng.beta(14, 6, size), 0.7),
}
SIMULATIONS = 1000
LEAST_COVERAGE = 0.94  # 95%, less the noise of so many simulations


def assert_covers(samples, truth, least):
    _, low, high, _ = np.array([bounded_mean(sample, least) for sample in samples]).T
    assert np.mean((low <= truth) & (truth <= high)) >= LEAST_COVERAGE
    assert ((least <= low) & (low < high) & (high <= 1)).all()


@pytest.mark.parametrize("rows", [10, 40])
@pytest.mark.parametrize("truth", TRUTHS)
def test_the_intervals_of_a_mean_and_of_a_gain_cover_the_truth(truth, rows):
    rng = np.random.default_rng(0)
    draw, mean = TRUTHS[truth]
    ours = draw(rng, (SIMULATIONS, rows))
    assert_covers(ours, mean, least=0)
    theirs = ours * (rng.random(ours.shape) < 0.85)  # the same, but for a failure on some rows
    assert_covers(ours - theirs, 0.15 * mean, least=-1)
    assert_covers(ours - draw(rng, ours.shape), 0, least=-1)


@pytest.mark.parametrize("right", [0, 1, 7, 10])
def test_scores_of_0_and_1_get_the_exact_binomial_interval(right):
    estimate = bounded_mean(1.0 * (np.arange(10) < right))
    assert estimate[1:3] == pytest.approx(stats.binomtest(right, 10).proportion_ci())


@pytest.mark.parametrize(("rows", "most"), [(40, 1.7), (4000, 1.1)])
def test_an_interval_of_continuous_scores_approaches_the_t_interval(rows, most):
    scores = np.random.default_rng(0).beta(14, 6, rows)
    estimate = bounded_mean(scores)
    textbook = stats.ttest_1samp(scores, 0).confidence_interval()
    assert estimate.high - estimate.low < most * (textbook.high - textbook.low)


def test_few_wins_may_be_luck_however_large_and_many_are_not_however_small():
    assert may_be_luck(np.ones(1))
    assert may_be_luck(np.repeat([1.0, 0], 5))
    assert may_be_luck(np.zeros(40))
    assert not may_be_luck(np.full(6, 0.001))
    assert not may_be_luck(np.repeat([1.0, -1], [30, 10]))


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
