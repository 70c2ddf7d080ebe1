"""Finds a table's numbers for each role, which is a quantity that a law uses, such as `params` or `loss`."""

import difflib
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePath

import numpy as np

from posttrain.core.errors import UserError, located
from posttrain.scaling import quantities
from posttrain.scaling.laws import BASE_SCORE, Law
from posttrain.scaling.points import Array
from posttrain.scaling.quantities import unit_of
from posttrain.scaling.sources import SourceTable
from posttrain.tables import Row, fold

logger = logging.getLogger(__name__)

_TOKENS = "tokens_seen tokens training_tokens train_tokens *num_input_tokens_seen num_tokens train_num_tokens"
_SAMPLES = "samples_seen samples examples prompts_seen episodes"
_NAMES = {
    "params": "params model_params parameters n_params num_params num_parameters model_size size n",
    "samples": _SAMPLES,
    "tokens": f"{_TOKENS} sft_tokens d",
    "sft_tokens": f"sft_tokens fine_tuning_tokens finetuning_tokens {_TOKENS}",
    "pretrain_tokens": "pretrain_tokens pretraining_tokens pre_training_tokens pretraining_data_size",
    "unique_tokens": "unique_tokens",
    "data": f"data data_size sft_tokens {_TOKENS} {_SAMPLES} d",
    "flops": "flops flop compute training_flops training_flop",
    "loss": "eval_loss test_loss val_loss validation_loss *_val_loss loss train_loss error_rate",
    "score": "eval_accuracy test_accuracy val_accuracy val_core_*_mean@* val_test_score_* eval_reward score "
    "accuracy acc pass@1 reward train_reward critic_score_mean",
    "step": "train_global_step global_step step steps",
    "prompts": "prompts_seen prompts",
    "unique_prompts": "unique_prompts_seen unique_prompts",
    "seconds": "elapsed_seconds",
}
NAMES = {role: names.split() for role, names in _NAMES.items()}
"""The usual column names for each role, best first. In a plain table, `loss` and `score` match first."""

RUN_NAMES = ("run", "model", "name", "config_name", "seed")
CELL = "value"
"""The column that a wide table's cells go to."""
RATES = ("samples_per_step", "tokens_per_sample")
_PRODUCTS = {
    "samples": (1, "step", "samples_per_step"),
    "tokens": (1, "samples", "tokens_per_sample"),
    "sft_tokens": (1, "tokens"),
    "data": (1, "samples"),
    "flops": (6, "params", "tokens"),
}
"""The roles that can be worked out as a constant times other roles."""

# A mark is surely decimal after a lone 0, before other than three digits, or after the other mark.
_DECIMAL = {
    mark: re.compile(
        rf"(?<![\d.,])0[{mark}]\d|\d[{mark}](\d{{1,2}}|\d{{4,}})(?![\d.,])|\d[{other}]\d{{3}}[{mark}]\d"
    )
    for mark, other in (",.", ".,")
}
_ONE_MARK = re.compile(r"[^.,]*\d[.,]\d{3}[^.,]*")
_POINT_AND_SUFFIX = re.compile(r"\s*\d+\.\d{3}\s*[a-zA-Z]+\s*")
_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])\d+(?:\.\d+)?[mb](?![a-z\d])", re.IGNORECASE)
_NUMBER_HEADING = re.compile(r"[\d.,\s]+(e\+?\d+)?\s?[kmbt]?", re.IGNORECASE)


class RoleReader:
    """Gives each role an array of shape (rows,): from `--set`, from a column, or as a product of others."""

    def __init__(
        self, table: SourceTable, law: Law, chosen: Mapping[str, str], constants: Mapping[str, float]
    ) -> None:
        self.table, self._law, self._chosen, self._constants = table, law, chosen, constants
        self.origins: dict[str, str] = {}
        """Where each role that was found came from."""

    def find(self, role: str) -> Array | None:
        if role in self._constants:
            self.origins[role] = "--set"
            return np.full(len(self.table.rows), self._constants[role])
        if column := column_for(self.table, role, self._chosen):
            self.origins[role] = column
            return self.read(column, role)
        if role in _PRODUCTS:
            multiple, *names = _PRODUCTS[role]
            factors = [factor for name in names if (factor := self.find(str(name))) is not None]
            if len(factors) == len(names):
                self.origins[role] = " × ".join(map(str, _PRODUCTS[role])).removeprefix("1 × ")
                return multiple * np.prod(factors, axis=0)
        return None

    def input(self, role: str) -> Array:
        values = self.find(role)
        if values is None and role == "params":
            values = self._sizes_in_names()
        if values is None and role == self._law.progress and role != "loss":
            values = self.find("step")
            self.origins[role] = self.origins.get("step", "")
        if values is None:
            raise self._absent(role)
        return values / 100 if role.startswith(BASE_SCORE) and self._is_percent(values, role) else values

    def outcome(self) -> tuple[Array, tuple[float, float]]:
        """The law's outcome and its limits. The loss of an RL law is the error rate, 1 - score."""
        law, role = self._law, self._law.outcome
        if law.per_size and "loss" not in self._chosen:
            # The `loss` in an RL trainer's log is its objective, which says nothing of how good the model is.
            lacks_loss = self.table.is_log or "score" in self._chosen or self.find("loss") is None
            role = "score" if lacks_loss and self.find("score") is not None else role
        values = self.find(role)
        if values is None and (cell := named(self.table, CELL)):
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
        unit = unit_of(column)[1]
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
        columns = [column for name in RUN_NAMES if (column := named(self.table, name))]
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
        if unit_of(column)[1] != 1 or not unclear.strip()[-1].isdigit():
            reading = "a decimal mark" if ("," in unclear) == decimal_comma else "grouping thousands"
            logger.warning(
                "%s, %s: the mark in %r could be meant either way, and is read as %s.",
                *(self.table.name, column, unclear, reading),
            )
        return decimal_comma

    def _mark_of_the_file(self) -> str | None:
        """From the first of the law's columns that shows it. A loss or a score has no thousands."""
        for role in (self._law.outcome, "score", CELL, *self._law.inputs):
            with suppress(UserError):  # raised again, if the role is needed
                cells = self._texts(column_for(self.table, role, self._chosen) or CELL)
                marks = (mark for cell in cells for mark in re.findall(r"\d([.,])\d", cell))
                if mark := _decimal_mark(cells) if _is_count(role) else next(marks, None):
                    return mark
        return None

    def _texts(self, column: str) -> list[str]:
        return [cell for cell in self.table.cells(column) if isinstance(cell, str)]

    def _sizes_in_names(self) -> Array | None:
        places = [str(self.table.settings.get("run", "")), *PurePath(self.table.name).parts[:-3:-1]]
        sizes = [next(filter(None, map(size_in, [run, *places])), None) for run in self.run_names()]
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


def column_for(table: SourceTable, role: str, chosen: Mapping[str, str]) -> str | None:
    """Returns the column that `--column` chose for `role`, or else the one with the best of its `NAMES`."""
    if role in chosen:
        if column := named(table, chosen[role]):
            return column
        closest = difflib.get_close_matches(chosen[role], table.columns, n=1, cutoff=0)[0]
        raise UserError(f"{table.name} has no column {chosen[role]!r}. The nearest is {closest!r}.")
    is_outcome = role in ("loss", "score")
    taken = chosen.values() if is_outcome else ()  # One column may be both the step and the progress.
    spellings = {column: plain(column) for column in table.columns if column not in taken}
    names = NAMES.get(role, [role])
    for name in [role, *names] if is_outcome and not table.is_log else names:
        matches = [column for column, spelling in spellings.items() if fnmatchcase(spelling, name)]
        if len(matches) > 1:
            raise UserError(
                f"{table.name}: {matches[0]!r} and {matches[1]!r} could both be the {role}. "
                f"Choose with --column {role}=NAME."
            )
        if matches:
            return matches[0]
    return None


def named(table: SourceTable, name: str) -> str | None:
    """The column that a user means by `name`."""
    if name in table.columns:
        return name
    if table.is_log and name.removeprefix("data.") in table.columns:  # as it stands in verl's file
        return name.removeprefix("data.")
    return next((column for column in table.columns if plain(column) == plain(name)), None)


def plain(column: str) -> str:
    """One spelling for `eval/loss`, `Eval Loss` and `eval_loss (%)`."""
    return fold(unit_of(column)[0].replace("/", "_")).strip("_")


def size_in(name: str) -> str | None:
    """The `0.5B` of `Qwen2.5-0.5B-Instruct`."""
    sizes = _SIZE_IN_NAME.findall(name)
    return sizes[0] if len(sizes) == 1 else None


def lengthen(table: SourceTable, role: str) -> SourceTable:
    """Makes a row of each cell of a wide table, in which the headings are values of `role`."""
    headings = {column: column for column in table.columns if _NUMBER_HEADING.fullmatch(column)}
    if role == "params":
        headings |= {column: size for column in table.columns if (size := size_in(column))}
    if len(headings) < 2:
        return table
    rows = []
    for row in table.rows:
        shared = {column: cell for column, cell in row.values.items() if column not in headings}
        for column, value in headings.items():
            cell = {role: value, CELL: row.values.get(column)}
            rows.append(Row(shared | cell, f"{row.where}, column {column}"))
    return replace(table, rows=rows)


def _is_count(role: str) -> bool:
    return not (role in ("loss", "score", CELL) or role.startswith(BASE_SCORE))


def _decimal_mark(cells: list[str]) -> str | None:
    return next((mark for mark in ".," if any(map(_DECIMAL[mark].search, cells))), None)
