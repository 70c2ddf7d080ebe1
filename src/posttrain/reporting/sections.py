"""Builds the sections of a page: those about training runs, then about scored data, then about fits."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from posttrain.core.errors import UserError
from posttrain.core.statistics import CONFIDENCE, Estimate, mean_estimate
from posttrain.core.text import counted
from posttrain.reporting.blocks import (
    LARGE,
    SMALL,
    Bar,
    Bars,
    Block,
    Chart,
    Charts,
    Finding,
    Pen,
    Remarks,
    Section,
    Stat,
    Table,
    cell,
    chart,
    pens_for,
)
from posttrain.reporting.outcomes import (
    ACCURACY,
    HELD_OUT_LOSS,
    HELD_OUT_REWARD,
    Measure,
    Outcome,
    difference,
    evaluations,
    is_clear,
)
from posttrain.reporting.runs import Run
from posttrain.scaling import plot
from posttrain.scaling.forecasting import Forecaster, in_words
from posttrain.scaling.outlook import held_out_outlook
from posttrain.scaling.quantities import shown, span
from posttrain.scaling.result import Fit
from posttrain.selection import comparison
from posttrain.selection.comparison import Comparison, ScoredSet
from posttrain.selection.store import ATTENTION, FIELDS, SPECTRAL, StoredScores
from posttrain.train import rl_metrics
from posttrain.train.rl_metrics import WINDOW

_MOST_POINTS = 150
_LOSSES = {
    "dpo": "Mean over pairs",
    "distill": "KL to the teacher, in nats a token",
    "quantize": "KL to the original, in nats a token",
}
_MOST_DOTS = 400
_MOST_BANDS = 6
_READ_BY_HEALTH = {"equal_groups", "cut_off", "error_token_rate", "entropy"}
_LENGTH = "response_tokens"
_HEADLINE_FIELDS = ("effective_rank", *FIELDS, _LENGTH)
"""The conclusion is about the first of these that every set has."""


@dataclass(frozen=True)
class Overlay:
    """Charts a figure over the steps, with a line for each run. A chart is None if no run has its figure."""

    arms: Mapping[str, Sequence[Run]]

    @property
    def runs(self) -> list[Run]:
        return [run for members in self.arms.values() for run in members]

    def held_out(self, measure: Measure, caption: str = "") -> Chart | None:
        def draw(axes: Axes) -> None:
            for run, pen in self._pens(measure.field):
                _line(axes, run.series(measure.field), pen, marker="o", markersize=4)
                for step, each in evaluations(run, measure).items():
                    if each.interval:
                        axes.plot([step, step], each.interval, "_-", color=pen.colour, linewidth=1, alpha=0.7)

        intervals = f"With {CONFIDENCE:.0%} intervals over the problems"
        losses = dict.fromkeys(_LOSSES.get(run.manifest.command, "Mean over tokens") for run in self.runs)
        caption = caption or ("; ".join(losses) if measure is HELD_OUT_LOSS else intervals)
        if measure is ACCURACY:
            graders = {line.eval_grader for run in self.runs for line in run.lines if line.eval_grader}
            caption += f", graded by --match {', '.join(sorted(graders))}" if graders else ""
        title = measure.name[0].upper() + measure.name[1:]
        return self._chart(title, caption, measure.field, draw, share=measure is ACCURACY)

    def trend(self, title: str, field: str, *, share: bool = False) -> Chart | None:
        drawn = [(run.series(field), pen) for run, pen in self._pens(field)]
        has_dots, has_bands = sum(len(series) for series, _ in drawn) <= _MOST_DOTS, len(drawn) <= _MOST_BANDS

        def draw(axes: Axes) -> None:
            for series, pen in drawn:
                if len(series) < WINDOW:
                    _line(axes, series, pen, marker=".")
                    continue
                means = smoothed(series)
                _line(axes, {step: each.value for step, each in means.items()}, pen)
                if has_dots:
                    axes.scatter(list(series), list(series.values()), 5, pen.colour, alpha=0.45, linewidths=0)
                if has_bands:
                    ends = np.array([each.interval for each in means.values()])
                    floor = 0 if min(series.values()) >= 0 else -np.inf
                    low, high = ends.clip(floor, 1 if share else np.inf).T
                    axes.fill_between(list(means), low, high, color=pen.colour, alpha=0.13, linewidth=0)

        caption = f"Moving mean, with its {CONFIDENCE:.0%} interval" if has_bands else "Moving mean"
        if all(len(series) < WINDOW for series, _ in drawn):
            caption = "Each step; too few yet for an interval"
        return self._chart(title, caption, field, draw, share)

    def every_step(self, title: str, caption: str, field: str) -> Chart | None:
        """Charts a figure without smoothing, which would hide the peaks that matter in it."""

        def draw(axes: Axes) -> None:
            for run, pen in self._pens(field):
                series = run.series(field)
                _line(axes, series, pen, linewidth=1.3, marker="." if len(series) < WINDOW else "")

        return self._chart(title, caption, field, draw, share=False)

    def grid(self, *charts: Chart | None) -> Charts:
        legend = list(pens_for(self.arms).items()) if len(self.runs) > 1 else []
        return Charts([each for each in charts if each], legend)

    def _pens(self, field: str) -> Iterator[tuple[Run, Pen]]:
        for name, pen in pens_for(self.arms).items():
            yield from ((run, pen) for run in self.arms[name] if run.series(field))

    def _chart(
        self, title: str, caption: str, field: str, draw: Callable[[Axes], None], share: bool
    ) -> Chart | None:
        return chart(title, caption, partial(_over_steps, draw, share)) if any(self._pens(field)) else None


def smoothed(series: Mapping[int, float]) -> dict[int, Estimate]:
    """The mean of the steps around each. Steps draw their own problems, so each is an independent unit."""
    steps, values = list(series), list(series.values())
    reach = max(WINDOW, len(values) // 25) // 2
    centres = np.linspace(0, len(values) - 1, min(len(values), _MOST_POINTS)).round().astype(int)
    return {steps[at]: mean_estimate(values[max(at - reach, 0) : at + reach + 1]) for at in centres}


def _line(axes: Axes, series: Mapping[int, float], pen: Pen, **style: Any) -> None:
    axes.plot(list(series), list(series.values()), color=pen.colour, linestyle=pen.dashes, **style)


def _over_steps(draw: Callable[[Axes], None], share: bool, axes: Axes) -> None:
    draw(axes)
    axes.set_xlabel("Step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    if share:
        axes.update_datalim([(0, 0)], updatex=False)
        axes.autoscale()
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
    if not axes.dataLim.intervaly.any():  # always 0, as mismatch should be
        axes.set(ylim=(-0.1, 1), yticks=[0])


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
            overlay.trend("Held-out pairs where the chosen reply gained more", "eval_preferred", share=True),
            overlay.trend("Training pairs where the chosen reply gained more", "preferred", share=True),
            overlay.trend("Margin between the implicit rewards", "margin"),
            overlay.trend("KL to the teacher", "teacher_kl"),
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
        overlay.trend("Turns in a rollout", "turns"),
        overlay.trend("Tool calls that failed", "tool_failure_rate", share=True),
        overlay.trend("Responses cut off", "cut_off", share=True),
        overlay.trend("Groups with equal rewards", "equal_groups", share=True),
        overlay.every_step("Gradient norm", "Before clipping", "grad_norm"),
    )
    title = "Mismatch and health" if any(run.is_rl for run in runs) else "Health"
    return Section(title, _mismatch(runs), [charts])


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
    untimed = "Loading, evaluating and saving are not timed."
    return Section("Time", Finding(f"The steps took {_clock(total)}{split}.", untimed), [Bars(bars)])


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
    summed = [run for run in overlay.runs if len(run.functions) > 1]
    for name in dict.fromkeys(name for run in summed for name in run.functions):
        measure = Measure(f"held-out reward: {name}", f"eval_rewards/{name}", ".3f", 1)
        yield overlay.held_out(measure, "Mean, without its weight")
        yield overlay.trend(f"Training reward: {name}", f"rewards/{name}")


def _standing(name: str, outcome: Outcome) -> list[str]:
    measure = outcome.measure
    before = measure.shown(outcome.before) if outcome.before else ""
    figures = map(cell, (before, measure.shown(outcome.after), outcome.shown_change()))
    return [name, measure.name, f"{outcome.step:,}", *figures]


def _benchmarks(run: Run) -> Iterator[list[str]]:
    """Yields the table's rows for each benchmark, as it was last measured."""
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
    peaks = {run.name: max(series.values()) for run in runs if (series := run.series("mismatch_max"))}
    if not peaks:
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
    return "" if value is None or value == [] else str(value)


def scores_section(scores: Mapping[str, StoredScores]) -> Section:
    sets = dict(zip(scores, Comparison.of(list(scores.values())).sets, strict=True))
    fields = [
        field
        for field in (_LENGTH, *FIELDS)
        if any(field in each.means for each in sets.values())
        and not (field.endswith("_residual") and len(sets) == 1)  # a lone set's average zero
    ]
    cells = [["Data", "Rows", *(_words(field).capitalize() for field in fields)]]
    cells += [
        [f"{name}\n{each.model}", f"{each.rows:,}", *(_mean(each, field) for field in fields)]
        for name, each in sets.items()
    ]
    heading, *rows = cells if len(sets) > len(fields) else [list(each) for each in zip(*cells, strict=True)]
    blocks: list[Block] = [
        _layer_charts({name: each for name, each in sets.items() if each.layers}),
        Table(heading, rows),
        Remarks(["Means over the rows. A residual is the score's logarithm, less what length explains."]),
    ]
    return Section("Data scores", _scores_finding(sets), blocks)


def _scores_finding(sets: Mapping[str, ScoredSet]) -> Finding:
    field = next(each for each in _HEADLINE_FIELDS if all(each in own.means for own in sets.values()))
    order = sorted(sets, key=lambda name: sets[name].means[field].value)
    top, bottom = sets[order[-1]], sets[order[0]]
    if len(sets) == 1:
        with_length = top.correlations[field][_LENGTH]
        return Finding(
            f"Over {counted(top.rows, 'row')} of {order[0]}, mean {_words(field)} is {top.means[field]:.4g}.",
            f"Its rank correlation with the response's length is {with_length:+.2f}."
            if abs(with_length) <= 1
            else "",
        )
    sentence = (
        f"Mean {_words(field)} is highest in {order[-1]}, at {top.means[field].value:.4g}, "
        f"and lowest in {order[0]}, at {bottom.means[field].value:.4g}."
    )
    if len({(each.model, each.template, each.max_tokens) for each in sets.values()}) > 1:
        return Finding(
            sentence, "The sets differ in model, template or --max-tokens, so the gap may not be the data's."
        )
    gap = difference(top.means[field], bottom.means[field])
    finding = Finding(sentence, f"The gap is {gap:.3g}{'' if is_clear(gap) else ', which may be noise'}.")
    if (residual := f"{field}_residual") not in top.means.keys() & bottom.means.keys():
        return finding
    logs = difference(top.means[residual], bottom.means[residual])
    ends = logs.interval and (math.expm1(logs.interval[0]), math.expm1(logs.interval[1]))
    raw = top.means[field].value / bottom.means[field].value - 1
    return finding.adding(
        f"That is {raw:+.0%}; with length controlled, it is {Estimate(math.expm1(logs.value), ends):+.0%}."
    )


def _layer_charts(sets: Mapping[str, ScoredSet]) -> Charts:
    charts = [
        chart(
            f"{_words(measure).capitalize()}, {kind}", "", partial(_draw_layers, sets, kind, measure), SMALL
        )
        for measure in (SPECTRAL if sets else ())
        for kind in ATTENTION
    ]
    return Charts(charts, list(pens_for(sets).items()), size="small")


def _draw_layers(sets: Mapping[str, ScoredSet], projection: str, measure: str, axes: Axes) -> None:
    lines = comparison.draw_panel(axes, [each.layers for each in sets.values()], projection, measure)
    for line, pen in zip(lines, pens_for(sets).values(), strict=True):
        line.set(color=pen.colour, linestyle=pen.dashes, linewidth=1.3)
    axes.set_xticks([0, 0.5, 1], ["first", "layer", "last"])
    if axes.get_yscale() == "log":
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)),
            major_formatter=StrMethodFormatter("{x:g}"),
            minor_formatter=NullFormatter(),
        )


def _mean(scored: ScoredSet, field: str) -> str:
    style = ",.0f" if field == _LENGTH else "+.2f" if field.endswith("_residual") else ".3g"
    return cell(format(scored.means[field], style)) if field in scored.means else ""


def _words(field: str) -> str:
    return field.replace("_", " ")


def outlook_section(runs: Sequence[Run]) -> Section | None:
    outlooks = {run.name: outlook for run in runs if (outlook := held_out_outlook(run.folder))}
    if not outlooks:
        return None
    title = "Should it train longer?"
    if len(runs) == 1:
        (only,) = outlooks.values()
        return Section(title, Finding(only.headline, only.prediction), [Remarks(only.advice)])
    rows = [[name, f"{each.headline}\n{each.prediction}"] for name, each in outlooks.items()]
    return Section(title, None, [Table(["Run", "Outlook"], rows)])


def fit_section(name: str, fit: Fit) -> Section:
    forecaster = Forecaster.of(fit)
    parameters = [
        [symbol, shown(each.value), span(*each.interval) + ("" if each.identified else "\nnot identified")]
        for symbol, each in fit.parameters.items()
    ]
    backtests = [
        [held_out, f"{trial.error:.3g}", f"{trial.naive_error:.3g}"]
        for held_out, trial in fit.backtest.by_name.items()
        if trial
    ]
    caption = f"{fit.formula}. Bands are {CONFIDENCE:.0%} intervals."
    title = f"{fit.law}, on {fit.points:,} points: R² {fit.r2:.3f}"
    blocks: list[Block] = [
        Charts([chart(title, caption, partial(_draw_fit, forecaster), LARGE)], size="large"),
        Table(["Held out in a back-test", "The law's error", "A naive forecast's"], backtests),
        Remarks(fit.findings),
        Remarks(fit.warnings, warning=True),
        Table(["Parameter", "Value", f"{CONFIDENCE:.0%} interval"], parameters),
    ]
    return Section(f"Forecast: {name}", _forecast(forecaster), blocks)


def _forecast(forecaster: Forecaster) -> Finding:
    """Forecasts the end of the best curve, unless `posttrain forecast` would decline to."""
    law, at = forecaster.curves.law, plot.end_of_best_curve(forecaster)
    try:
        forecaster.check(at)
    except UserError as refusal:
        return Finding(f"The {law.name} law cannot yet forecast beyond its data.", str(refusal))
    forecast = forecaster.forecast(at)
    return Finding(
        f"The {law.name} law forecasts a {law.outcome} of {shown(forecast.value)} at {in_words(at)}.",
        f"The {CONFIDENCE:.0%} interval is {span(*forecast.interval)}. {forecast.reach}",
    )


def _draw_fit(forecaster: Forecaster, axes: Axes) -> None:
    handles = plot.draw_panel(axes, forecaster)
    axes.figure.legend(handles=handles, loc="outside lower center", ncols=3, fontsize=8.5, columnspacing=1)
