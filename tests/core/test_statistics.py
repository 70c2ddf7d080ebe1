from itertools import combinations

import numpy as np
import pytest
from scipy.stats import binomtest

from posttrain.core.statistics import mean_interval, paired_interval, pass_at_k, wilson_interval


@pytest.mark.parametrize(("correct", "rows"), [(0, 1), (0, 20), (1, 29), (81, 263), (300, 300)])
def test_one_sample_a_problem_gives_scipys_wilson_interval(correct, rows):
    expected = pytest.approx(tuple(binomtest(correct, rows).proportion_ci(0.9, method="wilson")))
    assert wilson_interval(correct, rows) == expected
    assert mean_interval([1.0] * correct + [0.0] * (rows - correct)) == expected


@pytest.mark.parametrize("correct", range(7))
@pytest.mark.parametrize("k", [1, 3, 6])
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(correct, k):
    subsets = list(combinations([True] * correct + [False] * (6 - correct), k))
    assert pass_at_k(6, correct, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_undefined_estimates_are_refused():
    with pytest.raises(ValueError, match="pass@5"):
        pass_at_k(4, 1, 5)
    with pytest.raises(ValueError, match="no proportion"):
        wilson_interval(0, 0)


def test_the_paired_interval_is_bonett_and_prices_closed_form():
    # Of 21 pairs, 1 is gained and 7 are lost: (2 - 8) / 23 ± 1.96 * sqrt((10 / 23 - (6 / 23)^2) / 23).
    before, after = [1, 0] + [1] * 7 + [0] * 12, [1, 1] + [0] * 19
    assert paired_interval(before, after, confidence=0.95) == pytest.approx((-0.508, -0.013), abs=5e-4)


def test_no_changed_problem_is_not_certainty():
    radius = 1.6449 * 2**0.5 / 12
    assert paired_interval([1, 0] * 5, [1, 0] * 5) == pytest.approx((-radius, radius), abs=1e-4)


@pytest.mark.parametrize(("problems", "samples"), [(5, 1), (5, 8), (30, 4), (200, 1), (200, 8)])
def test_intervals_cover_the_truth_about_nine_times_in_ten(problems, samples):
    random = np.random.default_rng(0)
    chance = random.beta(0.5, 1.5, size=(1000, problems))  # the mean is 0.25
    before = (random.binomial(samples, chance) / samples).tolist()
    after = (random.binomial(samples, 0.2 + 0.8 * chance) / samples).tolist()  # the mean is 0.4
    ceiling = 0.93 if problems == 200 else 1.0  # with many problems they must not be too wide either
    assert 0.87 <= np.mean([low <= 0.25 <= high for low, high in map(mean_interval, before)]) <= ceiling
    gains = map(paired_interval, before, after)
    assert 0.87 <= np.mean([low <= 0.15 <= high for low, high in gains]) <= ceiling
