"""Layer curves, drawn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from posttrain.quality.comparison import curve
from posttrain.quality.fields import ATTENTION, SPECTRAL


def draw(sets: Mapping[str, Sequence[dict[str, Any]]]) -> Figure:
    """A panel for each measure and projection, with a line for each set's layer means."""
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    panels = figure.subplots(len(SPECTRAL), len(ATTENTION), sharex=True)
    for measure, row in zip(SPECTRAL, panels, strict=True):
        for kind, axes in zip(ATTENTION, row, strict=True):
            curves = [curve(layers, kind, measure) for layers in sets.values()]
            lines = [axes.plot(np.linspace(0, 1, len(values)), values)[0] for values in curves]
            axes.set(
                title=kind if axes in panels[0] else "",
                yscale="log" if measure == "nuclear_norm" else "linear",
            )
        row[0].set_ylabel(measure.replace("_", " ").capitalize())
    figure.supxlabel("Depth, from the first layer to the last", fontsize="medium")
    legend = figure.legend(
        lines, list(sets), loc="outside upper center", ncols=min(4, len(sets)), frameon=False
    )
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure
