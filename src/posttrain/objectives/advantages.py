"""From one group's rewards to its advantages. A reward of None takes no part, and its advantage is 0."""

from collections.abc import Sequence
from statistics import mean, stdev

_EPSILON = 1e-6


def centred(rewards: Sequence[float | None]) -> list[float]:
    """`statistics.mean` is exact, so equal rewards give exactly 0."""
    known = [reward for reward in rewards if reward is not None]
    centre = mean(known) if known else 0.0
    return [0.0 if reward is None else reward - centre for reward in rewards]


def normalized(rewards: Sequence[float | None]) -> list[float]:
    known = [reward for reward in rewards if reward is not None]
    deviation = stdev(known) if len(known) > 1 else 0.0
    return [advantage / (deviation + _EPSILON) for advantage in centred(rewards)]


def length_penalty(length: int, limit: int, share: float) -> float:
    """DAPO's: from 0 down to -1 over the last `share` of the length limit."""
    return min(0.0, (limit * (1 - share) - length) / (limit * share)) if share else 0.0
