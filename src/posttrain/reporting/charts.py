"""One look for every chart, and its way into the page as SVG."""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from posttrain.reporting.blocks import Chart, Pen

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
