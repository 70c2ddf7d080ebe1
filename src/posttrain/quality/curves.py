"""Layer curves, drawn."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posttrain.quality.comparison import curve
from posttrain.quality.fields import ATTENTION, SPECTRAL

DEPTH = "Depth, from the first layer to the last"


def draw(sets: Mapping[str, Sequence[dict[str, Any]]]) -> Figure:
    """A panel for each measure and projection, with a line for each set's layer means."""
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    panels = figure.subplots(len(SPECTRAL), len(ATTENTION), sharex=True)
    for measure, row in zip(SPECTRAL, panels, strict=True):
        for kind, axes in zip(ATTENTION, row, strict=True):
            lines = draw_panel(axes, sets.values(), kind, measure)
            axes.set_title(kind if axes in panels[0] else "")
        row[0].set_ylabel(measure.replace("_", " ").capitalize())
    figure.supxlabel(DEPTH, fontsize="medium")
    legend = figure.legend(
        lines, list(sets), loc="outside upper center", ncols=min(4, len(sets)), frameon=False
    )
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure


def draw_panel(
    axes: Axes, sets: Iterable[Sequence[dict[str, Any]]], projection: str, measure: str
) -> list[Line2D]:
    """A line for each set, by relative depth, so that models with different numbers of layers compare."""
    axes.set_yscale("log" if measure == "nuclear_norm" else "linear")
    curves = [curve(layers, projection, measure) for layers in sets]
    return [axes.plot(np.linspace(0, 1, len(values)), values)[0] for values in curves]
