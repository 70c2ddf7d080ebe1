"""The sections about runs: what they learned, whether they stayed healthy, and where their time went."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from posttrain.core.statistics import Estimate
from posttrain.core.text import counted
from posttrain.reporting.blocks import Bar, Bars, Block, Chart, Finding, Remarks, Section, Stat, Table, cell
from posttrain.reporting.charts import Overlay
from posttrain.reporting.outcomes import ACCURACY, HELD_OUT_LOSS, HELD_OUT_REWARD, Measure, Outcome
from posttrain.reporting.runs import Run
from posttrain.train import rl_metrics

_READ_BY_HEALTH = {"equal_groups", "cut_off", "error_token_rate", "entropy"}


def tiles(run: Run, outcome: Outcome) -> list[Stat]:
    measure, seconds = outcome.measure, run.total("seconds")
    start = f"from {measure.shown(outcome.before.value)}" if outcome.before else f"at step {outcome.step:,}"
    found = [Stat(measure.name.capitalize(), measure.shown(outcome.after.value), start)]
    if mismatch := run.series("mismatch_max"):
        tokens = counted(round(run.total("mismatch_tokens")), "recomputed token")
        found.append(Stat("Largest mismatch", f"{max(mismatch.values()):.2g}", f"over {tokens}"))
    if rate := _tokens_a_second(run):
        found.append(Stat("Sampling" if run.is_rl else "Training", f"{rate:,.0f}", "tokens a second"))
    return [*found, Stat("Time in steps", _clock(seconds), counted(run.step, "step"))]


def learning(overlay: Overlay, outcomes: Mapping[str, Outcome]) -> Section:
    has_own_reward = any(run.has_own_reward for run in overlay.runs)
    blocks: list[Block] = [
        overlay.grid(
            overlay.held_out(HELD_OUT_REWARD) if has_own_reward else None,
            overlay.held_out(ACCURACY),
            overlay.held_out(HELD_OUT_LOSS),
            overlay.trend("Training reward" if has_own_reward else "Training reward (accuracy)", "reward"),
            overlay.trend("Training accuracy", "accuracy", share=True) if has_own_reward else None,
            overlay.trend("Training loss", "imitation_loss"),
            *_by_function(overlay),
        )
    ]
    if len(overlay.runs) > 1:
        rows = [_standing(name, outcome) for name, outcome in outcomes.items()]
        blocks.append(Table(["Run", "Measure", "At step", "Before", "After", "Change"], rows))
    rows = [row for run in overlay.runs for row in _benchmarks(run)]
    blocks.append(Table(["Benchmark", "Run", "At step", "Rows", "Accuracy", "Majority answer"], rows))
    return Section("Learning", None, blocks)


def stability(overlay: Overlay) -> Section:
    runs = overlay.runs
    has_mismatch = any(any(run.series("mismatch_kl").values()) for run in runs)
    has_errors = any(any(run.series("error_token_rate").values()) for run in runs)
    charts = overlay.grid(
        overlay.every_step("Largest mismatch", "In a token's log-probability", "mismatch_max"),
        overlay.every_step("Mismatch as KL", "Mean over the recomputed tokens", "mismatch_kl")
        if has_mismatch
        else None,
        overlay.trend("Error tokens", "error_token_rate", share=True) if has_errors else None,
        overlay.trend("Entropy", "entropy"),
        overlay.trend("Tokens in a response", "response_length"),
        overlay.trend("Responses cut off", "cut_off", share=True),
        overlay.trend("Groups with equal rewards", "equal_groups", share=True),
        overlay.every_step("Gradient norm", "Before clipping", "grad_norm"),
    )
    return Section(
        "Mismatch and health" if any(run.is_rl for run in runs) else "Health", _mismatch(runs), [charts]
    )


def warnings(runs: Sequence[Run]) -> Remarks:
    lines = []
    for run in runs:
        history = [line.model_dump(exclude_none=True) for line in run.lines if line.step]
        if history and all(line.keys() >= _READ_BY_HEALTH for line in history):
            lines += [f"{run.name}: {warning}" for warning in rl_metrics.warnings(history).values()]
        if skipped := round(run.total("skipped_updates")):
            lines.append(f"{run.name}: skipped {counted(skipped, 'update')}, as the gradient was not finite.")
    return Remarks(lines, warning=True)


def time_spent(runs: Sequence[Run]) -> Section | None:
    if not (timed := [run for run in runs if run.total("seconds") > 0]):
        return None
    longest, bars = max(run.total("seconds") for run in timed), []
    for run in timed:
        seconds, sampling = run.total("seconds"), run.total("rollout_seconds")
        parts = {"Sampling and grading": sampling, "Updating": seconds - sampling}
        facts = [_clock(seconds), f"{seconds / len(run.series('seconds')):,.1f} s a step"]
        facts += [f"{sampling / seconds:.0%} sampling"] if sampling else []
        facts += [f"{rate:,.0f} tokens a second"] if (rate := _tokens_a_second(run)) else []
        bars.append(Bar(run.name, " · ".join(facts), {name: each / longest for name, each in parts.items()}))
    total, sampling = (sum(run.total(field) for run in timed) for field in ("seconds", "rollout_seconds"))
    split = f": {sampling / total:.0%} sampling and {1 - sampling / total:.0%} updating" if sampling else ""
    finding = Finding(
        f"The steps took {_clock(total)}{split}.", "Loading, evaluating and saving are not timed."
    )
    return Section("Time", finding, [Bars(bars)])


def settings(runs: Sequence[Run]) -> Section:
    names = dict.fromkeys(name for run in runs for name in run.manifest.settings if name != "out")
    values = {name: [_setting(run.manifest.settings.get(name)) for run in runs] for name in names}
    differing = [[name, *own] for name, own in values.items() if len(set(own)) > 1]
    shared = [[name, own[0]] for name, own in values.items() if len(set(own)) == 1 and own[0]]
    label = "Settings that all the runs share" if len(runs) > 1 else "Every setting of the run"
    blocks = [
        Table(["Setting", *(run.name for run in runs)], differing, folded_under="Settings that differ"),
        Table(["Setting", "Value"], shared, folded_under=label),
    ]
    return Section("Settings", None, blocks)


def _by_function(overlay: Overlay) -> Iterator[Chart | None]:
    """Charts of each reward function that is summed with others."""
    for name in dict.fromkeys(
        name for run in overlay.runs if len(run.functions) > 1 for name in run.functions
    ):
        measure = Measure(f"held-out reward: {name}", f"eval_rewards/{name}", ".3f", 1)
        yield overlay.held_out(measure, "Mean, without its weight")
        yield overlay.trend(f"Training reward: {name}", f"rewards/{name}")


def _standing(name: str, outcome: Outcome) -> list[str]:
    measure = outcome.measure
    before = measure.shown(outcome.before) if outcome.before else ""
    figures = map(cell, (before, measure.shown(outcome.after), outcome.shown_change()))
    return [name, measure.name, f"{outcome.step:,}", *figures]


def _benchmarks(run: Run) -> Iterator[list[str]]:
    """As they were last measured."""
    if not (measured := [line for line in run.lines if line.eval_benchmarks]):
        return
    for each in measured[-1].eval_benchmarks:
        for part, score in (("all", each), ("yes/no", each.yes_no), ("open", each.open)):
            if score and score.accuracy is not None:
                yield [
                    f"{Path(*Path(each.data).parts[-2:])}\n{part} questions",
                    run.name,
                    f"{measured[-1].step:,}",
                    f"{score.rows:,}",
                    cell(ACCURACY.shown(Estimate(score.accuracy, score.interval))),
                    "" if score.majority is None else ACCURACY.shown(score.majority),
                ]


def _mismatch(runs: Sequence[Run]) -> Finding | None:
    if not (
        peaks := {run.name: max(series.values()) for run in runs if (series := run.series("mismatch_max"))}
    ):
        return None
    worst = max(peaks, key=peaks.__getitem__)
    rates = [rate for run in runs for rate in run.series("error_token_rate").values()]
    errors = "No token was in a repeated or garbled span." if rates and not any(rates) else ""
    if peaks[worst]:
        where = f", in {worst}" if len(runs) > 1 else ""
        return Finding(
            f"Sampler and learner differed by up to {peaks[worst]:.2g} in a token's log-probability{where}.",
            errors,
        )
    tokens = round(sum(run.total("mismatch_tokens") for run in runs))
    return Finding(
        f"Sampler and learner agreed exactly on the {counted(tokens, 'token')} that the learner recomputed.",
        errors,
    )


def _tokens_a_second(run: Run) -> float:
    tokens, seconds = ("completion_tokens", "rollout_seconds") if run.is_rl else ("tokens", "seconds")
    return run.total(tokens) / run.total(seconds) if run.total(seconds) else 0


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.3g} s"


def _setting(value: object) -> str:
    return "" if value is None or value == [] else value if isinstance(value, str) else repr(value)
