"""One look for every chart, and its way into the page as SVG.

Charts of a figure over the steps, with a line for each run.
"""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from posttrain.core.statistics import CONFIDENCE, Estimate, mean_estimate
from posttrain.reporting.blocks import Chart, Charts, Pen
from posttrain.reporting.outcomes import ACCURACY, HELD_OUT_LOSS, Measure, evaluations
from posttrain.reporting.runs import Run
from posttrain.train.rl_metrics import WINDOW

SMALL, MEDIUM, LARGE = (2.7, 2.1), (4.2, 2.6), (4.8, 4.1)
"""In inches. Each chart is drawn alone, so that the page can wrap them and their text stays legible."""

_COLOURS = ("#2563c9", "#d9660b", "#0f8b6d", "#b83280", "#7551c2", "#8a6d1b", "#1597b8", "#5b6472")
_GREY = "#5b6472"
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # the browser sets the text
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#c5cad3",
    "axes.labelcolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaee",
    "xtick.color": "#c5cad3",
    "xtick.labelcolor": _GREY,
    "ytick.labelcolor": _GREY,
    "ytick.left": False,
    "legend.frameon": False,
    "lines.linewidth": 1.7,
}


def pens_for(names: Iterable[str]) -> dict[str, Pen]:
    """Dashes are named as both matplotlib and CSS name them."""
    pens = [Pen(colour, dashes) for dashes in ("solid", "dashed", "dotted") for colour in _COLOURS]
    return dict(zip(names, itertools.cycle(pens)))


def chart(
    title: str, caption: str, draw: Callable[[Axes], object], size: tuple[float, float] = MEDIUM
) -> Chart:
    """Users' names belong in the title and the legend, which are HTML, and never in the drawing."""
    with style.context(["default", _STYLE, {"svg.hashsalt": title}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Data has no positive values")  # the empty panel says as much
        figure = Figure(figsize=size, layout="constrained")
        draw(figure.add_subplot())
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", transparent=True, metadata=metadata)
    svg = text.getvalue()
    return Chart(title, caption, Markup(re.sub(r'<g id="\w+"', "<g", svg[svg.index("<svg") :])))


_MOST_POINTS = 150
_MOST_DOTS = 400
_MOST_BANDS = 6


def smoothed(series: Mapping[int, float]) -> dict[int, Estimate]:
    """The mean of the steps around each. Steps draw their own problems, so each is an independent unit."""
    steps, values = list(series), list(series.values())
    reach = max(WINDOW, len(values) // 25) // 2
    centres = np.linspace(0, len(values) - 1, min(len(values), _MOST_POINTS)).round().astype(int)
    return {steps[at]: mean_estimate(values[max(at - reach, 0) : at + reach + 1]) for at in centres}


@dataclass(frozen=True)
class Overlay:
    """Each method gives None if no run has the figure."""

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
        caption = caption or ("Mean over tokens" if measure is HELD_OUT_LOSS else intervals)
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
                    low, high = ends.clip(
                        0 if min(series.values()) >= 0 else -np.inf, 1 if share else np.inf
                    ).T
                    axes.fill_between(list(means), low, high, color=pen.colour, alpha=0.13, linewidth=0)

        caption = f"Moving mean, with its {CONFIDENCE:.0%} interval" if has_bands else "Moving mean"
        if all(len(series) < WINDOW for series, _ in drawn):
            caption = "Each step; too few yet for an interval"
        return self._chart(title, caption, field, draw, share)

    def every_step(self, title: str, caption: str, field: str) -> Chart | None:
        """For figures whose peaks matter, and which smoothing would hide."""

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
