"""What every source is read into."""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from posttrain.tables import MISSING, Row, column_names, lookup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    is_log: bool = False
    """A trainer wrote it: it holds one run, and most of its rows have no evaluation."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the run was started with. These may group runs, but take no role."""

    @functools.cached_property
    def columns(self) -> list[str]:
        return column_names(self.rows)

    def cells(self, column: str) -> list[Any]:
        cells = (row.values.get(column) if "." not in column else lookup(row, column) for row in self.rows)
        return [None if cell is MISSING else cell for cell in cells]


def log_of(name: str, rows: Iterable[Row]) -> Table:
    """One row a step, from a log that may write training and evaluation apart, or redo steps on resuming."""
    steps: dict[Any, Row] = {}
    redone = []
    for row in rows:
        step = row.values.get("step")
        step = step if isinstance(step, int | float | str) else row.where
        earlier = steps.get(step, row).values
        if any(earlier.get(key, value) != value for key, value in row.values.items() if value == value):
            redone.append(row)
        steps[step] = replace(row, values=earlier | row.values)
    if redone:
        logger.warning(
            "%s: %d steps are logged twice, as after a restart. The later values count.",
            *(redone[0].where, len(redone)),
        )
    return Table(name, list(steps.values()), is_log=True)
