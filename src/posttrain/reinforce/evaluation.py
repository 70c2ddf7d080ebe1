"""Accuracy on held-out problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Self

from posttrain.core.statistics import Interval, mean_interval, pass_at_k, with_interval
from posttrain.core.words import counted
from posttrain.reinforce.benchmarks import mean_of

if TYPE_CHECKING:
    from posttrain.reinforce.samples import Sample


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    """pass@1: the share of responses that are correct."""
    interval: Interval
    rows: int
    samples: int
    """For each row."""
    pass_at_k: dict[str, float]
    """For k = 1, 2, 4, ... and `samples`: the chance that any of k responses is correct."""
    pass_at_k_intervals: dict[str, Interval]
    reward: float | None
    cut_off: int
    no_answer: int
    correct: list[int]
    """How many responses to each row are correct."""

    @classmethod
    def of(cls, samples: Sequence["Sample"], per_row: int) -> Self:
        correct = [
            sum(s.correct for s in samples[at : at + per_row]) for at in range(0, len(samples), per_row)
        ]
        ks = sorted({per_row, *(2**power for power in range(per_row.bit_length()))})
        chances = {str(k): [pass_at_k(per_row, count, k) for count in correct] for k in ks}
        known = [sample.reward for sample in samples if sample.reward is not None]
        return cls(
            accuracy=sum(correct) / len(samples),
            interval=mean_interval(chances["1"]),
            rows=len(correct),
            samples=per_row,
            pass_at_k={k: fmean(rates) for k, rates in chances.items()},
            pass_at_k_intervals={k: mean_interval(rates) for k, rates in chances.items()},
            reward=fmean(known) if known else None,
            cut_off=sum(sample.cut_off for sample in samples),
            no_answer=sum(sample.unanswered for sample in samples),
            correct=correct,
        )

    @classmethod
    def mean_of(cls, parts: Sequence["Evaluation"]) -> Self:
        """Of several benchmarks: the mean of their scores, and the sum of their counts."""
        means = {
            k: mean_of([(each.pass_at_k[k], each.pass_at_k_intervals[k]) for each in parts])
            for k in parts[0].pass_at_k
        }
        rewards = [each.reward for each in parts if each.reward is not None]
        return cls(
            accuracy=fmean(each.accuracy for each in parts),
            interval=means["1"][1],
            rows=sum(each.rows for each in parts),
            samples=parts[0].samples,
            pass_at_k={k: mean for k, (mean, _) in means.items()},
            pass_at_k_intervals={k: interval for k, (_, interval) in means.items()},
            reward=fmean(rewards) if rewards else None,
            cut_off=sum(each.cut_off for each in parts),
            no_answer=sum(each.no_answer for each in parts),
            correct=[count for each in parts for count in each.correct],
        )

    @property
    def rates(self) -> list[float]:
        return [count / self.samples for count in self.correct]

    def __str__(self) -> str:
        lines = [
            f"Accuracy on {counted(self.rows, 'problem')}: {with_interval(self.accuracy, self.interval)}"
        ]
        lines += [
            f"pass@{k}: {with_interval(chance, self.pass_at_k_intervals[k])}"
            for k, chance in self.pass_at_k.items()
            if k != "1"
        ]
        lines.append(
            f"Of {self.rows * self.samples:,} responses, {self.cut_off:,} were cut off and "
            f"{self.no_answer:,} had no answer."
        )
        return "\n".join(lines)
