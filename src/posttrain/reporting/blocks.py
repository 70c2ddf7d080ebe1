"""The blocks that a page is made of. The template escapes all of their text, except a chart's SVG."""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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


@dataclass(frozen=True)
class Finding:
    sentence: str
    evidence: str = ""

    def adding(self, evidence: str) -> "Finding":
        return Finding(self.sentence, f"{self.evidence} {evidence}".lstrip())


@dataclass(frozen=True)
class Stat:
    label: str
    value: str
    detail: str


@dataclass(frozen=True)
class Pen:
    colour: str
    dashes: str


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: Markup


@dataclass(frozen=True)
class Charts:
    kind: ClassVar = "charts"
    charts: Sequence[Chart]
    legend: Sequence[tuple[str, Pen]] = ()
    size: str = "medium"


@dataclass(frozen=True)
class Table:
    kind: ClassVar = "table"
    heading: Sequence[str]
    rows: Sequence[Sequence[str]]
    """Whatever follows a line break in a cell is shown smaller."""
    folded_under: str = ""


@dataclass(frozen=True)
class Bar:
    label: str
    summary: str
    parts: dict[str, float]
    """Each part's length, as a share of the full width."""


@dataclass(frozen=True)
class Bars:
    kind: ClassVar = "bars"
    bars: Sequence[Bar]


@dataclass(frozen=True)
class Remarks:
    kind: ClassVar = "remarks"
    lines: Sequence[str]
    warning: bool = False


Block = Charts | Table | Bars | Remarks


@dataclass(frozen=True)
class Section:
    title: str
    finding: Finding | None
    blocks: Sequence[Block]


def cell(text: str) -> str:
    """A figure for a table, with the interval in its brackets as the second line."""
    return text.replace(" (", "\n(", 1)


def pens_for(names: Iterable[str]) -> dict[str, Pen]:
    """Gives each name a colour and dashes. The dashes have names that both matplotlib and CSS know."""
    pens = [Pen(colour, dashes) for dashes in ("solid", "dashed", "dotted") for colour in _COLOURS]
    return dict(zip(names, itertools.cycle(pens)))


def chart(
    title: str, caption: str, draw: Callable[[Axes], object], size: tuple[float, float] = MEDIUM
) -> Chart:
    """Renders `draw` as SVG. Users' names must stay out of the drawing, since it is not escaped."""
    with style.context(["default", _STYLE, {"svg.hashsalt": title}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Data has no positive values")  # the empty panel says as much
        figure = Figure(figsize=size, layout="constrained")
        draw(figure.add_subplot())
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", transparent=True, metadata=metadata)
    svg = text.getvalue()
    return Chart(title, caption, Markup(re.sub(r'<g id="\w+"', "<g", svg[svg.index("<svg") :])))
