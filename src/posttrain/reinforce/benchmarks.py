"""Scores on several benchmarks, each beside what always giving its commonest answer would score."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Self

from posttrain.core.statistics import Interval, mean_interval, shown_reward, with_interval
from posttrain.rewards import normalised

if TYPE_CHECKING:
    from posttrain.reinforce.task import Item


@dataclass(frozen=True)
class Score:
    rows: int
    accuracy: float | None
    interval: Interval | None
    majority: float | None
    """The share that have the commonest gold answer. These three are of the rows with a gold answer."""

    @classmethod
    def of(cls, rows: Sequence[tuple[str, float]]) -> Self:
        if not rows:
            return cls(0, None, None, None)
        golds, rates = zip(*rows, strict=True)
        return cls(len(rows), fmean(rates), mean_interval(rates), max(Counter(golds).values()) / len(rows))

    @property
    def baseline(self) -> str:
        return "" if self.majority is None else f"; the majority answer gets {self.majority:.1%}"

    def __str__(self) -> str:
        if self.accuracy is None or self.interval is None:
            return "no gold answers"
        return f"{with_interval(self.accuracy, self.interval)} of {self.rows:,}{self.baseline}"


@dataclass(frozen=True)
class Benchmark(Score):
    data: str = ""
    yes_no: Score | None = None
    open: Score | None = None
    """These two only where it has both kinds of question."""
    reward: float | None = None
    reward_interval: Interval | None = None
    """These two only with the user's own reward."""

    @classmethod
    def measured(cls, data: str, items: Sequence["Item"], rates: Sequence[float | None]) -> Self:
        rows = [
            (normalised(item.gold), rate) for item, rate in zip(items, rates, strict=True) if rate is not None
        ]
        kinds = [[row for row in rows if (row[0] in ("yes", "no")) == closed] for closed in (True, False)]
        yes_no, others = map(Score.of, kinds) if all(kinds) else (None, None)
        return cls(**vars(Score.of(rows)) | {"rows": len(rates)}, data=data, yes_no=yes_no, open=others)

    @property
    def kinds(self) -> list[str]:
        named = {"yes/no": self.yes_no, "open": self.open}
        return [f"  {name}: {score}" for name, score in named.items() if score]

    def __str__(self) -> str:
        figures = super().__str__()
        if self.reward is not None:
            accuracy = "" if self.accuracy is None else f"; accuracy {figures}"
            figures = f"reward {shown_reward(self.reward, self.reward_interval)}{accuracy}"
        return "\n".join([f"{self.data}: {figures}", *self.kinds])


def mean_of(scores: Sequence[tuple[float, Interval]]) -> tuple[float, Interval]:
    """Each benchmark counts the same. Their errors are independent, so they add in squares."""
    if len(scores) == 1:
        return scores[0]
    mean = fmean(value for value, _ in scores)
    low, high = (math.hypot(*(ends[side] - value for value, ends in scores)) / len(scores) for side in (0, 1))
    return mean, (mean - low, mean + high)
