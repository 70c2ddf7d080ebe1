"""The sentence that sums up the runs. It claims no more than the intervals allow."""

from collections.abc import Mapping, Sequence

from posttrain.core.statistics import Estimate, mean_estimate
from posttrain.core.words import counted
from posttrain.reinforce.health import WINDOW
from posttrain.reporting.blocks import Finding
from posttrain.reporting.outcomes import HELD_OUT_REWARD, Outcome, difference, is_clear
from posttrain.reporting.runs import Run

BySeed = dict[int, Outcome]


def conclude(arms: Mapping[str, Sequence[Run]], outcomes: Mapping[str, Outcome]) -> Finding:
    """`outcomes` are by the run's name, for those that have one."""
    runs = [run for members in arms.values() for run in members]
    started = [run for run in runs if run.name in outcomes]
    if not started:
        return Finding("No training step has been recorded yet.")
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
    verdict = (
        "clearly ahead of" if is_clear(gap) else "but is within noise of" if gap.interval else "followed by"
    )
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
    deciding = ("--eval-data", "--benchmark", "--reward")
    digests = [value for flag, value in run.manifest.fingerprints.items() if flag.startswith(deciding)]
    return (*digests, run.manifest.settings.get("eval_limit"))
