"""The flags that pick and label rows: `--set`, `--where` and `--group`."""

import difflib
import math
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from posttrain.core.errors import UserError, located
from posttrain.scaling import quantities
from posttrain.scaling.points import SAME_SIZE, Array, Values
from posttrain.scaling.reading import roles
from posttrain.scaling.reading.table import Table
from posttrain.tables import fold

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "!=": operator.ne}
_COMPARISONS |= {"<": operator.lt, ">": operator.gt, "=": operator.eq}


@dataclass(frozen=True)
class Constant:
    """`--set [RUN:]ROLE=VALUE`, which applies to the runs that have RUN in their name."""

    run: str
    role: str
    value: float

    @classmethod
    def parse(cls, text: str, known: Sequence[str]) -> Self:
        target, _, value = text.rpartition("=")
        run, _, role = target.rpartition(":")
        with located(f"--set {text!r}"):
            if fold(role) not in known:
                raise UserError(f"write ROLE=VALUE or RUN:ROLE=VALUE, with one of {', '.join(known)}.")
            return cls(run, fold(role), quantities.positive(value))


def labels(table: Table, name: str) -> list[str]:
    """What each row has under `name`, which is a column or one of its run's settings."""
    if column := roles.named(table, name):
        return [_label(cell) for cell in table.cells(column)]
    if fold(name) in table.settings or fold(name) == "run":
        return [_label(table.settings.get(fold(name), table.name))] * len(table.rows)
    closest = difflib.get_close_matches(name, [*table.columns, *table.settings], n=1, cutoff=0)[0]
    raise UserError(f"{table.name} has no column {name!r}. The nearest is {closest!r}.")


def meets(condition: str, table: Table, numbers: Values) -> Array:
    """Which rows meet a condition on a role or a column, such as `params<=32B` or `family=OPT`."""
    with located(f"--where {condition!r}"):
        if not (parts := re.fullmatch(rf"\s*(.+?)\s*({'|'.join(_COMPARISONS)})=?\s*(.+?)\s*", condition)):
            raise UserError("write a name, a comparison and a value, as in 'params<=32B' or family=OPT.")
        name, sign, wanted = parts.groups()
        if fold(name) in numbers:
            values, limit = numbers[fold(name)], _limit(wanted)
            if fold(name) == "params":  # 135M means the model of 134,515,008
                values = np.where((values > limit / SAME_SIZE) & (values < limit * SAME_SIZE), limit, values)
            return _COMPARISONS[sign](values, limit)
        if sign in ("=", "!="):
            return _COMPARISONS[sign](np.array(labels(table, name)), _label(wanted))
        values = np.array([quantities.parse(label) for label in labels(table, name)])
        return _COMPARISONS[sign](values, _limit(wanted))


def _limit(text: str) -> float:
    if math.isnan(number := quantities.parse(text)):
        raise UserError("compare with a number between -1e100 and 1e100.")
    return number


def _label(cell: Any) -> str:
    """One spelling for a number, so that 5 and 5.0 are one group."""
    text = "" if cell is None else str(cell).strip()
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return f"{number:.15g}"
    return text
