"""Estimates of accuracy and reward, with intervals. The problem, not the sample, is the independent unit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

CONFIDENCE = 0.9

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None

    def __format__(self, style: str) -> str:
        ends = f" ({self.interval[0]:{style}} to {self.interval[1]:{style}})" if self.interval else ""
        return f"{self.value:{style}}{ends}"


def mean_estimate(values: Iterable[float]) -> Estimate:
    """Returns the mean, with Student's interval if there is more than one value."""
    from scipy.special import stdtrit  # slow to import

    sample = [float(each) for each in values]
    mean = fmean(sample)
    if len(sample) < 2:
        return Estimate(mean, None)
    radius = float(stdtrit(len(sample) - 1, (1 + CONFIDENCE) / 2)) * stdev(sample) / math.sqrt(len(sample))
    return Estimate(mean, (mean - radius, mean + radius))


def known_mean(values: Iterable[float | None]) -> float | None:
    """The mean of those that are not None, if there are any."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def wilson_interval(successes: float, trials: float, *, confidence: float = CONFIDENCE) -> Interval:
    """Wilson's score interval for a proportion."""
    if trials <= 0 or not 0 <= successes <= trials:
        raise ValueError(f"{successes} successes in {trials} trials is no proportion")
    z = _critical_value(confidence)
    centre = (successes + z**2 / 2) / (trials + z**2)
    radius = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    # At the edges the bound is exact, and rounding must not leave the estimate outside it.
    return (0.0 if successes == 0 else centre - radius, 1.0 if successes == trials else centre + radius)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that any of k samples is right, without bias, from `samples` of them (Chen et al., 2021)."""
    if not (1 <= k <= samples and 0 <= correct <= samples):
        raise ValueError(f"pass@{k} is undefined for {correct} correct of {samples}")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def mean_interval(rates: Sequence[float], *, confidence: float = CONFIDENCE) -> Interval:
    """An interval for the mean of per-problem pass rates: Wilson's, at the effective number of trials.

    Rates between 0 and 1 vary less than single outcomes, so each is worth more than one trial. That ratio of
    variances is shrunk towards 1, lest a few equal rates claim certainty. It is 1 with one sample a problem.
    """
    mean = fmean(rates)
    prior = _critical_value(confidence) ** 2 / 4
    squares = math.fsum((rate - mean) ** 2 for rate in rates)
    trials = len(rates) * (len(rates) * mean * (1 - mean) + prior) / (squares + prior)
    return wilson_interval(mean * trials, trials, confidence=confidence)


def paired_interval(
    before: Sequence[float], after: Sequence[float], *, confidence: float = CONFIDENCE
) -> Interval:
    """An interval for the mean of `after - before`, both being pass rates on the same problems.

    One imagined gain and one imagined loss keep it honest when problems are few or none changed. With one
    sample a problem, this is the interval of Bonett and Price (2012).
    """
    changes = [new - old for old, new in zip(before, after, strict=True)] + [1.0, -1.0]
    mean = fmean(changes)
    error = math.sqrt(math.fsum((change - mean) ** 2 for change in changes)) / len(changes)
    radius = _critical_value(confidence) * error
    return (max(-1.0, mean - radius), min(1.0, mean + radius))


def reward_estimate(rewards: Sequence[float]) -> Estimate:
    """The mean of each problem's reward, on any scale. Passes and fails get the interval of a proportion."""
    if {*rewards} <= {0, 1}:
        return Estimate(fmean(rewards), mean_interval(rewards))
    return mean_estimate(rewards)


def reward_change(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """The mean of `after - before`, both being rewards on the same problems."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    if {*before, *after} <= {0, 1}:
        return Estimate(fmean(changes), paired_interval(before, after))
    return mean_estimate(changes)


def shown_reward(reward: float | None, interval: Interval | None = None) -> str:
    if reward is None:
        return "none"
    ends = f" ({CONFIDENCE:.0%} interval {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
    return f"{reward:.3f}{ends}"


def with_interval(rate: float, interval: Interval) -> str:
    return f"{rate:.1%} ({CONFIDENCE:.0%} interval {interval[0]:.1%} to {interval[1]:.1%})"


def _critical_value(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)
