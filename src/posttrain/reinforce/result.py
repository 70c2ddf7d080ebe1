"""The closing summary of `posttrain rl`."""

from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

from posttrain.core.statistics import CONFIDENCE, Interval, paired_interval
from posttrain.core.words import counted
from posttrain.reinforce.health import WINDOW
from posttrain.reinforce.trainer import Trainer
from posttrain.training.journal import Journal


@dataclass(frozen=True)
class HeldOut:
    rows: int
    before: float
    after: float
    change: float
    interval: Interval
    """Of the change, paired by problem."""
    cut_off: int
    no_answer: int
    """After training."""


@dataclass(frozen=True)
class RLResult:
    out: str
    model: str
    steps: int
    backend: str
    updates: int
    seconds: float
    """In steps; loading, evaluating and saving are not counted."""
    first_reward: float | None
    last_reward: float | None
    """Means over the first and the last few steps."""
    mismatch_max: float
    mismatch_tokens: int
    responses: int
    cut_off: int
    no_answer: int
    reward_failures: int
    held_out: HeldOut | None

    @classmethod
    def of(cls, run: Journal, trainer: Trainer) -> Self:
        lines = [line for line in run.metrics() if line["step"]]
        rewards = [line["reward"] for line in lines if line["reward"] is not None]
        few = min(WINDOW, max(1, len(rewards) // 2))
        return cls(
            out=str(run.path),
            model=str(run.model_path),
            steps=trainer.counters.step,
            backend=trainer.policy.backend,
            updates=sum(line["updates"] for line in lines),
            mismatch_tokens=sum(line["mismatch_tokens"] for line in lines),
            seconds=sum(line["seconds"] for line in lines),
            first_reward=fmean(rewards[:few]) if rewards else None,
            last_reward=fmean(rewards[-few:]) if rewards else None,
            mismatch_max=max((line["mismatch_max"] for line in lines), default=0.0),
            responses=sum(line["samples"] for line in lines),
            cut_off=_count(lines, "cut_off"),
            no_answer=_count(lines, "no_answer"),
            reward_failures=sum(line["reward_failures"] for line in lines),
            held_out=_held_out(trainer),
        )

    def __str__(self) -> str:
        lines = []
        if held := self.held_out:
            low, high = held.interval
            lines += [
                f"Held-out accuracy: {held.before:.1%} before, {held.after:.1%} after, on "
                f"{counted(held.rows, 'problem')}.",
                f"Change: {100 * held.change:+.1f} points ({CONFIDENCE:.0%} paired interval "
                f"{100 * low:+.1f} to {100 * high:+.1f}).",
                f"After training, {held.cut_off:,} held-out responses were cut off and "
                f"{held.no_answer:,} had no answer.",
            ]
        if self.first_reward is not None and self.last_reward is not None:
            lines.append(
                f"Training reward: {self.first_reward:.3f} at the start, {self.last_reward:.3f} at the end."
            )
        failures = f" {self.reward_failures:,} got no reward." if self.reward_failures else ""
        lines += [
            f"Of {self.responses:,} training responses, {self.cut_off:,} were cut off and "
            f"{self.no_answer:,} had no answer.{failures}",
            f"Steps: {self.steps:,} in {timedelta(seconds=round(self.seconds))}. Largest mismatch "
            f"between sampler and learner: {self.mismatch_max:.2g}, over {self.mismatch_tokens:,} "
            "recomputed tokens.",
            f"The model is in {self.model}",
        ]
        if not self.updates:
            lines.append("No step had anything to learn from, so its weights are unchanged.")
        elif not self.held_out:
            lines.append("To see held-out accuracy before and after, run with --eval-data.")
        return "\n".join(lines)


def _count(lines: list[dict[str, Any]], share: str) -> int:
    return sum(round(line[share] * line["samples"]) for line in lines)


def _held_out(trainer: Trainer) -> HeldOut | None:
    if not trainer.job.held_out:
        return None
    before, after = (trainer.counters.evaluations[step] for step in (0, trainer.counters.step))
    interval = paired_interval(before.correct, after.correct)
    change = after.accuracy - before.accuracy
    return HeldOut(
        after.rows, before.accuracy, after.accuracy, change, interval, after.cut_off, after.no_answer
    )
