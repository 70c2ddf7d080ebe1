"""Draws fits: the points, each curve with its band, and which points the back-tests held out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from posttrain.core.files import Inches, is_our_figure, save_figure
from posttrain.scaling.fitting import largest_size, late_steps
from posttrain.scaling.forecasting import Forecaster, Inputs
from posttrain.scaling.laws import Law
from posttrain.scaling.points import Array, Points, members
from posttrain.scaling.quantities import shown
from posttrain.scaling.result import Fit

_MAX_CURVES, _PANELS_ACROSS, _DPI = 8, 3, 120
_MOST_PANELS = 1000
_MARKS: dict[str, dict[str, Any]] = {
    "measured": {"marker": "o", "markersize": 3, "markeredgewidth": 0},
    "held out: late steps": {"marker": "o", "markersize": 4, "mfc": "none", "markeredgewidth": 0.7},
    "held out: largest size": {"marker": "x", "markersize": 4, "markeredgewidth": 0.7},
}


def save_plot(fits: Mapping[str, Fit], path: Path) -> None:
    save_figure(draw(fits), path, _DPI)


def is_plot(path: Path) -> bool:
    return is_our_figure(path, (_inches(*_grid(panels)) for panels in range(1, _MOST_PANELS)), _DPI)


def _grid(panels: int) -> tuple[int, int]:
    across = min(panels, _PANELS_ACROSS)
    return across, -(-panels // across)


def _inches(across: int, down: int) -> Inches:
    return 1.5 + 6 * across, 4.6 * down


def draw(fits: Mapping[str, Fit]) -> Figure:
    """Draws a panel for each fit, with its key as the title."""
    across, down = _grid(len(fits))
    figure = Figure(figsize=_inches(across, down), layout="constrained")
    with rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        for number, (title, fit) in enumerate(fits.items(), 1):
            axes = figure.add_subplot(down, across, number)
            axes.set_title(title, parse_math=False)  # a group's name may hold dollar signs
            handles = draw_panel(axes, Forecaster.of(fit))
            axes.legend(
                handles=handles,
                loc="upper left",
                bbox_to_anchor=(1, 1),
                frameon=False,
                fontsize=8,
                title="fit, 90% band",
            )
    return figure


def draw_panel(axes: Axes, forecaster: Forecaster) -> list[Artist]:
    """Draws one fit, and returns the entries for its legend."""
    law, points, tested = forecaster.curves.law, forecaster.curves.points, forecaster.backtest
    kind = np.zeros(len(points), int)  # Each point's place in `_MARKS`.
    if tested.steps:
        kind[late_steps(law, points)] = 1
    if tested.size:
        kind[largest_size(law, points)] = 2
    curves = members(points.labels(law.setup))
    drawn, best = np.linspace(0, len(curves) - 1, _MAX_CURVES).round(), _best(forecaster, curves)
    drawn[np.abs(drawn - best).argmin()] = best
    for number, rows in enumerate(curves):
        colour = colormaps["viridis"](0.85 * number / len(curves)) if number in drawn else (0.8, 0.8, 0.8, 1)
        for index, style in enumerate(_MARKS.values()):
            marked = points.where(rows[kind[rows] == index])
            axes.add_line(
                Line2D(marked[law.progress], marked[law.outcome], linestyle="", color=colour, **style)
            )
        if number in drawn:
            _curve(axes, forecaster, points.where(rows), colour)
    axes.set(xscale="log" if law.direction > 0 else "linear", xlabel=law.progress, ylabel=law.outcome)
    axes.autoscale()
    keys = [
        Line2D([], [], linestyle="", color="black", label=label, **style)
        for index, (label, style) in enumerate(_MARKS.items())
        if index in kind
    ]
    return [*axes.get_legend_handles_labels()[0], *keys]


def end_of_best_curve(forecaster: Forecaster) -> Inputs:
    """Returns the inputs at which the drawing of the best curve ends, some way beyond its data."""
    law, points = forecaster.curves.law, forecaster.curves.points
    curves = members(points.labels(law.setup))
    best = points.where(curves[_best(forecaster, curves)])
    setup = {role: float(best[role][0]) for role in law.setup}
    return setup | {law.progress: _horizon(law, best[law.progress])}


def _best(forecaster: Forecaster, curves: Sequence[Array]) -> int:
    merit = forecaster.curves.law.better * forecaster.curves.best(forecaster.curves.points.columns)
    return int(np.argmax([merit[rows].max() for rows in curves]))


def _horizon(law: Law, progress: Array) -> float:
    """How far a curve is drawn past the progress that was measured."""
    return float(progress.max() * 4 if law.direction > 0 else progress.min() * 0.85)


def _curve(axes: Axes, forecaster: Forecaster, own: Points, colour: ColorType) -> None:
    """Draws a curve on past its data, to show how its band widens."""
    law, everything = forecaster.curves.law, forecaster.curves.points
    setup = {role: float(own[role][0]) for role in law.setup}
    ends = np.array([(own if len(own) > 1 else everything)[law.progress].min(), own[law.progress].max()])
    along = np.geomspace(ends[0 if law.direction > 0 else 1], _horizon(law, ends), 60)
    forecasts = [forecaster.forecast(setup | {law.progress: value}) for value in along]
    label = ", ".join(shown(value) for role, value in setup.items() if role in ("params", "pretrain_tokens"))
    low, high = np.transpose([each.interval for each in forecasts])
    axes.plot(along, [each.value for each in forecasts], color=colour, linewidth=1.2, label=label)
    axes.fill_between(along, low, high, color=colour, alpha=0.15, linewidth=0)
