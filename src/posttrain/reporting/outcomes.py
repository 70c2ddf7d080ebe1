"""What a run achieved, by the best measure that it has: held-out if possible, and else of training."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from safetensors import SafetensorError, safe_open

from posttrain.core.statistics import CONFIDENCE, Estimate, Interval, mean_estimate, paired_interval
from posttrain.reinforce.benchmarks import mean_of
from posttrain.reinforce.health import WINDOW
from posttrain.reporting.logs import MetricsLine
from posttrain.reporting.runs import Run
from posttrain.runs.checkpoints import CheckpointStore


@dataclass(frozen=True)
class Measure:
    name: str
    field: str
    style: str
    better: int
    """1 if more is better, and -1 if less is."""

    @property
    def held_out(self) -> bool:
        return self.field.startswith("eval_")

    def shown(self, value: float | Estimate) -> str:
        return format(value, self.style)

    def shown_change(self, change: Estimate, kind: str = "interval") -> str:
        scale, style, unit = (100, "+.1f", " points") if self.style.endswith("%") else (1, "+.3f", "")
        text = f"{scale * change.value:{style}}{unit}"
        if change.interval:
            low, high = (format(scale * end, style) for end in change.interval)
            text += f" ({CONFIDENCE:.0%} {kind} {low} to {high})"
        return text


ACCURACY = Measure("held-out accuracy", "eval_accuracy", ".1%", 1)
HELD_OUT_REWARD = Measure("held-out reward", "eval_reward", ".3f", 1)
HELD_OUT_LOSS = Measure("held-out loss", "eval_loss", ".3f", -1)
REWARD = Measure("training reward", "reward", ".3f", 1)
LOSS = Measure("training loss", "imitation_loss", ".3f", -1)


@dataclass(frozen=True)
class Outcome:
    measure: Measure
    step: int
    after: Estimate
    before: Estimate | None = None
    change: Estimate | None = None
    paired_problems: int | None = None

    @classmethod
    def of(cls, run: Run) -> Self | None:
        """None until the run has taken a step."""
        for measure in [HELD_OUT_REWARD] if run.has_own_reward else [ACCURACY, HELD_OUT_LOSS]:
            if step := max(estimates := evaluations(run, measure), default=0):
                before, after = estimates.get(0), estimates[step]
                paired = next(line.eval_reward_change for line in run.lines if line.step == step)
                if before and paired and paired.interval:
                    before, after = replace(before, value=paired.before), replace(after, value=paired.after)
                    change = Estimate(paired.change, paired.interval)
                    return cls(measure, step, after, before, change, paired.rows)
                if before and measure is ACCURACY and (correct := _correct_by_problem(run, step)):
                    change = Estimate(after.value - before.value, paired_interval(*correct))
                    return cls(measure, step, after, before, change, len(correct[0]))
                return cls(measure, step, after, before, before and difference(after, before))
        measure = REWARD if run.is_rl else LOSS
        if not (values := list(run.series(measure.field).values())):
            return None
        if len(values) == 1:
            return cls(measure, run.step, mean_estimate(values))
        few = min(WINDOW, len(values) // 2)
        before, after = mean_estimate(values[:few]), mean_estimate(values[-few:])
        return cls(measure, run.step, after, before, difference(after, before))

    def shown_change(self) -> str:
        kind = "paired interval" if self.paired_problems else "interval"
        return self.measure.shown_change(self.change, kind) if self.change else ""


def evaluations(run: Run, measure: Measure) -> dict[int, Estimate]:
    return {
        line.step: Estimate(value, _interval(line, measure))
        for line in run.lines
        if (value := line.figure(measure.field)) is not None
    }


def _interval(line: MetricsLine, measure: Measure) -> Interval | None:
    if measure is HELD_OUT_REWARD:
        return line.eval_reward_interval
    if measure is not ACCURACY:
        return None
    scores = [(e.accuracy, e.interval) for e in line.eval_benchmarks if e.accuracy is not None and e.interval]
    return mean_of(scores)[1] if scores else line.eval_interval


def difference(one: Estimate, other: Estimate) -> Estimate:
    """`one - other`, taken as independent: their intervals' sides add in squares (Newcombe, 1998)."""
    gap = one.value - other.value
    if not (one.interval and other.interval):
        return Estimate(gap, None)
    below = math.hypot(one.value - one.interval[0], other.interval[1] - other.value)
    above = math.hypot(one.interval[1] - one.value, other.value - other.interval[0])
    return Estimate(gap, (gap - below, gap + above))


def is_clear(change: Estimate) -> bool:
    return change.interval is not None and not change.interval[0] <= 0 <= change.interval[1]


def _correct_by_problem(run: Run, step: int) -> tuple[list[int], list[int]] | None:
    """At the start and at `step`. Only a checkpoint's header has them, and it may be deleted at any time."""
    for _, path in CheckpointStore(run.folder / "checkpoints").files():
        with (
            suppress(OSError, SafetensorError, LookupError, TypeError, ValueError),
            safe_open(path, "numpy") as file,
        ):
            kept = json.loads(file.metadata()["state"])["evaluations"]
            return kept["0"]["correct"], kept[str(step)]["correct"]
    return None
