"""Works out what each run achieved, and the sentence that sums them up within what the intervals allow."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from safetensors import SafetensorError, safe_open

from posttrain.core.statistics import CONFIDENCE, Estimate, Interval, mean_estimate, paired_interval
from posttrain.core.text import counted
from posttrain.evaluation.scores import mean_of
from posttrain.reporting.blocks import Finding
from posttrain.reporting.runs import MetricsLine, Run
from posttrain.runs.checkpoints import CheckpointStore
from posttrain.train.rl_metrics import WINDOW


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
        """Uses a held-out measure if the run has one, and else a training one. It is None before any step."""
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
    """Returns `one - other`, taken as independent: their intervals' sides add in squares (Newcombe, 1998)."""
    gap = one.value - other.value
    if not (one.interval and other.interval):
        return Estimate(gap, None)
    below = math.hypot(one.value - one.interval[0], other.interval[1] - other.value)
    above = math.hypot(one.interval[1] - one.value, other.value - other.interval[0])
    return Estimate(gap, (gap - below, gap + above))


def is_clear(change: Estimate) -> bool:
    return change.interval is not None and not change.interval[0] <= 0 <= change.interval[1]


def _correct_by_problem(run: Run, step: int) -> tuple[list[int], list[int]] | None:
    """Returns which problems were right at the start and at `step`, or None if no checkpoint still says."""
    for _, path in CheckpointStore(run.folder / "checkpoints").files():
        with (
            suppress(OSError, SafetensorError, LookupError, TypeError, ValueError),
            safe_open(path, "numpy") as file,
        ):
            kept = json.loads(file.metadata()["state"])["evaluations"]
            return kept["0"]["correct"], kept[str(step)]["correct"]
    return None


BySeed = dict[int, Outcome]


def conclude(arms: Mapping[str, Sequence[Run]], outcomes: Mapping[str, Outcome]) -> Finding:
    """Writes the page's headline. `outcomes` is keyed by the names of the runs that have taken a step."""
    runs = [run for members in arms.values() for run in members]
    started = [run for run in runs if run.name in outcomes]
    if not started:
        return Finding("No training step has been recorded.")
    if len(started) == 1:
        return _of_one(started[0], outcomes[started[0].name], named=len(runs) > 1)
    tests = {(outcomes[run.name].measure, _held_out_data(run)) for run in started}
    if len(tests) > 1 or not outcomes[started[0].name].measure.held_out:
        return _tally(list(outcomes.values()))
    by_arm = {
        name: seeds
        for name, members in arms.items()
        if (seeds := {run.seed: outcomes[run.name] for run in members if run.name in outcomes})
    }
    finding = _ranking(by_arm) if len(by_arm) > 1 else _of_seeds(*by_arm.values())
    if len(steps := {outcome.step for outcome in outcomes.values()}) > 1:
        return finding.adding(
            f"The runs were measured at different steps, from {min(steps):,} to {max(steps):,}."
        )
    return finding


def _of_one(run: Run, outcome: Outcome, named: bool) -> Finding:
    measure, change = outcome.measure, outcome.change
    subject = f"In {run.name}, {measure.name}" if named else measure.name.capitalize()
    after = measure.shown(outcome.after.value)
    steps = counted(outcome.step, "step") + ("" if run.finished else " so far")
    if not (outcome.before and change):
        return Finding(f"{subject} is {after} after {steps}.", "Nothing was measured before, to compare.")
    if change.value and (is_clear(change) or not change.interval):
        verb = "rose" if change.value > 0 else "fell"
    else:
        verb = "did not clearly change, going"
    size = outcome.shown_change()
    if outcome.paired_problems:
        size += f", on {counted(outcome.paired_problems, 'problem')}"
    elif not change.interval:
        size += ", with no interval to tell it from noise"
    finding = Finding(
        f"{subject} {verb} from {measure.shown(outcome.before.value)} to {after} in {steps}.",
        f"The change is {size}.",
    )
    if measure.held_out:
        return finding
    return finding.adding(f"These are means of up to {WINDOW} steps at each end, not held-out figures.")


def _of_seeds(seeds: BySeed) -> Finding:
    outcomes = list(seeds.values())
    measure, changes = outcomes[0].measure, [each.change.value for each in outcomes if each.change]
    return Finding(
        f"Over {len(seeds)} seeds, {measure.name} ended at {measure.shown(_level(seeds))}.",
        f"The mean change is {measure.shown_change(mean_estimate(changes))}." if changes else "",
    )


def _ranking(arms: Mapping[str, BySeed]) -> Finding:
    measure = next(outcome.measure for seeds in arms.values() for outcome in seeds.values())
    best, second, *_ = sorted(arms, key=lambda name: -measure.better * _level(arms[name]).value)
    ahead, behind = arms[best], arms[second]
    if len(ahead) > 1 and ahead.keys() == behind.keys():
        gap = mean_estimate(ahead[seed].after.value - behind[seed].after.value for seed in ahead)
        basis = f"paired over {len(ahead)} seeds"
    else:
        gap = difference(_level(ahead), _level(behind))
        lone = min(len(ahead), len(behind)) == 1
        basis = "on a single seed, so another seed may rank them differently" if lone else "over their seeds"
    verdict = "followed by"
    if gap.interval:
        verdict = "clearly ahead of" if is_clear(gap) else "but is within noise of"
    return Finding(
        f"{best} has the best {measure.name}, {measure.shown(_level(ahead).value)}, "
        f"{verdict} {second} at {measure.shown(_level(behind).value)}.",
        f"The gap is {measure.shown_change(gap)}, {basis}.",
    )


def _tally(outcomes: Sequence[Outcome]) -> Finding:
    gains = [
        each.change.value * each.measure.better for each in outcomes if each.change and is_clear(each.change)
    ]
    better, worse = sum(gain > 0 for gain in gains) or "none", sum(gain < 0 for gain in gains) or "none"
    rewards = " with the same reward" if any(each.measure is HELD_OUT_REWARD for each in outcomes) else ""
    finding = Finding(
        f"Of {len(outcomes)} runs, {better} clearly improved and {worse} got clearly worse.",
        f"They were not all measured on the same held-out data{rewards}, so they are not ranked.",
    )
    untested = sum(not (each.change and each.change.interval) for each in outcomes)
    return finding.adding(f"There is no interval for {untested} of them.") if untested else finding


def _level(seeds: BySeed) -> Estimate:
    afters = [outcome.after for outcome in seeds.values()]
    return afters[0] if len(afters) == 1 else mean_estimate(each.value for each in afters)


def _held_out_data(run: Run) -> tuple[object, ...]:
    """Rewards are ranked only if they are the same reward, so its digest is a part of the test."""
    deciding = ("--eval-data", "--eval-split", "--benchmark", "--reward")
    digests = [value for flag, value in run.manifest.fingerprints.items() if flag.startswith(deciding)]
    return (*digests, run.manifest.settings.get("eval_limit"))
