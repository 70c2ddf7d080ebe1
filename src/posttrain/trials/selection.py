"""The outcome of fine-tuning on each score's choice. The seed is the independent unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from posttrain.core.statistics import CONFIDENCE, Estimate, mean_estimate
from posttrain.core.text_table import text_table

Result = Mapping[str, Any]
"""Of `posttrain sft`."""


@dataclass(frozen=True)
class Arm:
    by: str
    rows: float
    tokens: float
    eval_loss: Estimate
    against_random: Estimate | None
    """Its loss less that of `random`, paired by seed."""
    grad_norm_median: float
    grad_norm_max: float
    loss_spikes: float
    """These are all means over the seeds."""

    @classmethod
    def of(cls, by: str, runs: Sequence[Result], random: Sequence[Result]) -> Self:
        def mean(name: str) -> float:
            return fmean(run[name] for run in runs)

        gaps = [own["eval_loss"] - other["eval_loss"] for own, other in zip(runs, random, strict=True)]
        return cls(
            by,
            mean("rows"),
            mean("tokens_seen"),
            mean_estimate(run["eval_loss"] for run in runs),
            None if by == "random" else mean_estimate(gaps),
            *map(mean, ("grad_norm_median", "grad_norm_max", "loss_spikes")),
        )


@dataclass(frozen=True)
class TrialResult:
    out: str
    seeds: int
    eval_loss_before: float
    arms: list[Arm]
    """Best first."""

    @property
    def better_than_random(self) -> list[str]:
        return [
            arm.by
            for arm in self.arms
            if (gap := arm.against_random) and gap.interval and gap.interval[1] < 0
        ]

    def __str__(self) -> str:
        header = [
            "By",
            "Rows",
            "Tokens",
            "Held-out loss",
            "Less random's",
            "Gradient norm",
            "Its peak",
            "Spikes",
        ]
        lines = [
            [
                arm.by,
                f"{arm.rows:,.0f}",
                f"{arm.tokens:,.0f}",
                f"{arm.eval_loss:.4f}",
                f"{arm.against_random:+.4f}" if arm.against_random else "",
                f"{arm.grad_norm_median:.2f}",
                f"{arm.grad_norm_max:.2f}",
                f"{arm.loss_spikes:.1f}",
            ]
            for arm in self.arms
        ]
        winners = ", ".join(self.better_than_random)
        verdict = (
            f"Clearly better than random: {winners}."
            if winners
            else "No score is clearly better than random."
        )
        method = (
            f"Held-out loss was {self.eval_loss_before:.4f} before. Intervals are {CONFIDENCE:.0%}, over "
            f"{self.seeds} seeds."
        )
        return "\n".join([verdict, text_table([header, *lines]), method])
