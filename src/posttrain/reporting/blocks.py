"""What a page is made of. All of it is plain text to the template, except a chart's SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from markupsafe import Markup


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
    """A cell's second line is shown smaller."""
    folded_under: str = ""


@dataclass(frozen=True)
class Bar:
    label: str
    summary: str
    parts: dict[str, float]
    """Shares of the full width."""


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
