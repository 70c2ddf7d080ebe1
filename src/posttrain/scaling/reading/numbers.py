"""One table's numbers by role: read from a column, given with `--set`, or worked out from others."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath

import numpy as np

from posttrain.core.errors import UserError, located
from posttrain.scaling import quantities
from posttrain.scaling.law import Law
from posttrain.scaling.laws import BASE_SCORE
from posttrain.scaling.points import Array
from posttrain.scaling.reading import roles
from posttrain.scaling.reading.table import Table

logger = logging.getLogger(__name__)

RATES = ("samples_per_step", "tokens_per_sample")
_PRODUCTS = {
    "samples": (1, "step", "samples_per_step"),
    "tokens": (1, "samples", "tokens_per_sample"),
    "sft_tokens": (1, "tokens"),
    "data": (1, "samples"),
    "flops": (6, "params", "tokens"),
}
# A mark is surely decimal after a lone 0, before other than three digits, or after the other mark.
_DECIMAL = {
    mark: re.compile(
        rf"(?<![\d.,])0[{mark}]\d|\d[{mark}](\d{{1,2}}|\d{{4,}})(?![\d.,])|\d[{other}]\d{{3}}[{mark}]\d"
    )
    for mark, other in (",.", ".,")
}
_ONE_MARK = re.compile(r"[^.,]*\d[.,]\d{3}[^.,]*")
_POINT_AND_SUFFIX = re.compile(r"\s*\d+\.\d{3}\s*[a-zA-Z]+\s*")


class Numbers:
    def __init__(
        self, table: Table, law: Law, chosen: Mapping[str, str], constants: Mapping[str, float]
    ) -> None:
        self._law = law
        self.table, self._chosen, self._constants = table, chosen, constants
        self.origins: dict[str, str] = {}
        """Where each role that was found came from."""

    def find(self, role: str) -> Array | None:
        if role in self._constants:
            self.origins[role] = "--set"
            return np.full(len(self.table.rows), self._constants[role])
        if column := roles.column_for(self.table, role, self._chosen):
            self.origins[role] = column
            return self.read(column, role)
        if role in _PRODUCTS:
            multiple, *names = _PRODUCTS[role]
            factors = [factor for name in names if (factor := self.find(str(name))) is not None]
            if len(factors) == len(names):
                self.origins[role] = " × ".join(map(str, _PRODUCTS[role])).removeprefix("1 × ")
                return multiple * np.prod(factors, axis=0)
        return None

    def input(self, role: str, law: Law) -> Array:
        values = self.find(role)
        if values is None and role == "params":
            values = self._sizes_in_names()
        if values is None and role == law.progress != "loss" and (values := self.find("step")) is not None:
            self.origins[role] = self.origins["step"]
        if values is None:
            raise self._absent(role)
        return values / 100 if role.startswith(BASE_SCORE) and self._is_percent(values, role) else values

    def outcome(self, law: Law) -> tuple[Array, tuple[float, float]]:
        """The law's outcome and its limits. The loss of an RL law is the error rate, 1 - score."""
        role = law.outcome
        if law.per_size and "loss" not in self._chosen:
            # The `loss` in an RL trainer's log is its objective, which says nothing of how good the model is.
            lacks_loss = self.table.is_log or "score" in self._chosen or self.find("loss") is None
            role = "score" if lacks_loss and self.find("score") is not None else role
        values = self.find(role)
        if values is None and (cell := roles.named(self.table, roles.CELL)):
            values, self.origins[role] = self.read(cell, role), cell
        if values is None:
            raise self._absent(role)
        if role == "loss":
            return values, (0, 1 if law.per_size and not np.any(values > 1) else np.inf)

        top = 100 if self._is_percent(values, role) else 1
        bounded = not np.any(values > top) and not (self._is_reward(role) and np.any(values < 0))
        if law.outcome == "score":
            return values, (0, top) if bounded else (-np.inf if np.any(values < 0) else 0, np.inf)
        if not bounded:
            raise UserError(
                f"{self.table.name}: {self.origins[role]!r} runs from {np.nanmin(values):.3g} to "
                f"{np.nanmax(values):.3g}, so it is not the accuracy that {law.name} needs. "
                "Name one with --column score=NAME, or change only the law, to --law rl-sigmoid."
            )
        self.origins["loss"] = f"1 - {self.origins.pop(role)}"
        return np.where(values < 0, values, 1 - values / top), (0, 1)

    def read(self, column: str, role: str) -> Array:
        unit = quantities.unit_of(column)[1]
        is_count = _is_count(role)
        decimal_comma = is_count and self._has_decimal_comma(column)
        values = np.empty(len(self.table.rows))
        for at, (row, cell) in enumerate(zip(self.table.rows, self.table.cells(column), strict=True)):
            with located(f"{row.where}, {column}"):
                value = quantities.parse(cell, count=is_count, decimal_comma=decimal_comma)
            has_own_unit = isinstance(cell, str) and not cell.strip()[-1:].isdigit()
            values[at] = value if has_own_unit else value * unit
        return values

    def run_names(self) -> list[str]:
        columns = [column for name in roles.RUN_NAMES if (column := roles.named(self.table, name))]
        cells = zip(*map(self.table.cells, columns), strict=True)
        return [" ".join(str(cell).strip() for cell in row) for row in cells] or [""] * len(self.table.rows)

    def _has_decimal_comma(self, column: str) -> bool:
        """A column's own cells decide. Only where all could be read both ways, as `1,500` can, is the
        file's convention taken from the law's other columns. An unused column has no say."""
        cells = self._texts(column)
        if mark := _decimal_mark(cells):
            return mark == ","
        unclear = next(filter(_ONE_MARK.fullmatch, cells), None)
        if unclear is None or self._mark_of_the_file() != ",":
            return False
        # A spreadsheet respells numbers for its locale, but leaves text such as 1.125B as it was typed.
        decimal_comma = not _POINT_AND_SUFFIX.fullmatch(unclear)
        if quantities.unit_of(column)[1] != 1 or not unclear.strip()[-1].isdigit():
            reading = "a decimal mark" if ("," in unclear) == decimal_comma else "grouping thousands"
            logger.warning(
                "%s, %s: the mark in %r could be meant either way, and is read as %s.",
                *(self.table.name, column, unclear, reading),
            )
        return decimal_comma

    def _mark_of_the_file(self) -> str | None:
        """From the first of the law's columns that shows it. A loss or a score has no thousands."""
        for role in (self._law.outcome, "score", roles.CELL, *self._law.inputs):
            with suppress(UserError):  # raised again, if the role is needed
                cells = self._texts(roles.column_for(self.table, role, self._chosen) or roles.CELL)
                marks = (mark for cell in cells for mark in re.findall(r"\d([.,])\d", cell))
                if mark := _decimal_mark(cells) if _is_count(role) else next(marks, None):
                    return mark
        return None

    def _texts(self, column: str) -> list[str]:
        return [cell for cell in self.table.cells(column) if isinstance(cell, str)]

    def _sizes_in_names(self) -> Array | None:
        places = [str(self.table.settings.get("run", "")), *PurePath(self.table.name).parts[:-3:-1]]
        sizes = [next(filter(None, map(roles.size_in, [run, *places])), None) for run in self.run_names()]
        if not any(sizes):
            return None
        self.origins["params"] = "the names of the runs"
        return np.array([quantities.parse(size) for size in sizes])

    def _is_reward(self, role: str) -> bool:
        return bool(re.search("reward|critic/|return", self.origins[role], re.IGNORECASE))

    def _is_percent(self, values: Array, role: str) -> bool:
        above = values > 1.5
        if self._is_reward(role) or not above.any():
            return False
        if np.nanmedian(values) <= 1:
            raise UserError(
                f"{self.table.rows[above.argmax()].where}: {role} is {values[above][0]:g}, but most are "
                "fractions. Correct it; if they are all percentages, end the column's name in (%)."
            )
        return True

    def _absent(self, role: str) -> UserError:
        advice = f"Name it with --column {role}=NAME"
        if role in ("params", "pretrain_tokens"):
            advice = f"Give its value, as in --set {role}=7B, or name it with --column {role}=NAME"
        columns = ", ".join(self.table.columns[:60])
        return UserError(f"{self.table.name} has no column for {role}. {advice}. Its columns: {columns}.")


def _is_count(role: str) -> bool:
    return not (role in ("loss", "score", roles.CELL) or role.startswith(BASE_SCORE))


def _decimal_mark(cells: list[str]) -> str | None:
    return next((mark for mark in ".," if any(map(_DECIMAL[mark].search, cells))), None)
