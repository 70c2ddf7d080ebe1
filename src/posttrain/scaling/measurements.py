"""Gathers sources into points by `--set`, `--where` and `--group`, and accounts for each row left out."""

import difflib
import logging
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from posttrain.core.errors import UserError, located
from posttrain.core.text import counted, some_of
from posttrain.scaling import quantities
from posttrain.scaling.columns import NAMES, RATES, RoleReader, column_for, lengthen, named, plain
from posttrain.scaling.laws import BASE_SCORE, Law, law_named
from posttrain.scaling.points import SAME_SIZE, Array, Points, Values
from posttrain.scaling.sources import SourceTable, read_source
from posttrain.tables import fold, parse_roles

logger = logging.getLogger(__name__)

_EXTRAS = (
    "params",
    "step",
    "samples",
    "tokens",
    "flops",
    "prompts",
    "unique_prompts",
    "unique_tokens",
    "seconds",
)
"""The roles that are kept even if the law does not use them, so that a plan can give steps and hours."""
_UNTRAINED = "training had not begun"
_SUMMARY = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
_SCORE = re.compile(r"[\d.,\s]+%?")
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "!=": operator.ne}
_COMPARISONS |= {"<": operator.lt, ">": operator.gt, "=": operator.eq}


@dataclass(frozen=True)
class Query:
    sources: Sequence[str]
    law: str
    column: Sequence[str] = ()
    constants: Sequence[str] = ()
    where: Sequence[str] = ()
    group: str | None = None
    models_of: Law | None = None
    """If set, the sources list models and not measurements, and only this law's `setup` is read."""
    encoding: str | None = None


@dataclass(frozen=True)
class RejectedPoint:
    where: str
    reason: str


@dataclass(frozen=True)
class Measurements:
    law: Law
    points: Points
    groups: Array
    """Each point's value in the `--group` column."""
    origins: dict[str, str]
    """The column behind each of the law's roles."""
    rejected: tuple[RejectedPoint, ...]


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


def read_measurements(query: Query) -> Measurements:
    given = [fold(text.partition("=")[0].rpartition(":")[2]) for text in (*query.column, *query.constants)]
    bases = [role for role in given if role.startswith(BASE_SCORE)]
    known = list(dict.fromkeys([*NAMES, *bases]))
    chosen = parse_roles(query.column, known)
    constants = [Constant.parse(text, [*known, *RATES]) for text in query.constants]

    for (run, role), count in Counter((each.run, each.role) for each in set(constants)).items():
        if count > 1:
            used = next(each.value for each in reversed(constants) if (each.run, each.role) == (run, role))
            logger.warning("--set gives %s %d values. The last is used: %g.", role, count, used)

    expected = [*chosen.values(), *(name for names in NAMES.values() for name in names)]
    found = {
        table.name: table
        for source in query.sources
        for table in read_source(source, expected, query.encoding)
    }
    if not (tables := [table for table in found.values() if table.rows]):
        raise UserError(f"{', '.join(query.sources)} holds no measurements yet.")
    for constant in constants:
        if not any(constant.run in name for name in found):
            raise UserError(f"--set: no run has {constant.run!r} in its name. The runs: {', '.join(found)}.")

    law = query.models_of or law_named(query.law, bases + _base_scores(tables[0], chosen))
    if law.with_bases and not any(role.startswith(BASE_SCORE) for role in law.inputs):
        raise UserError(
            f"{tables[0].name} has no scores of the base models. Start their column names with base_, "
            "or name them, as in --column base_reasoning=GSM8K."
        )
    parts = []
    for table, summary in map(_without_summary_row, tables):
        own = {constant.role: constant.value for constant in constants if constant.run in table.name}
        part = _read_table(RoleReader(_as_long_table(table, law, chosen, own), law, chosen, own), law, query)
        if len(tables) > 1 or table.is_log:
            names = np.array([f"{table.name} {run}".strip() for run in part.points.run], str)
            part = replace(part, points=replace(part.points, run=names))
        parts.append(replace(part, rejected=part.rejected + summary))
    return _joined(parts, query)


def _without_summary_row(table: SourceTable) -> tuple[SourceTable, tuple[RejectedPoint, ...]]:
    """Sets aside a last row that alone is labelled like a spreadsheet's total, or it would pass for a run."""
    if not table.is_log and table.columns:
        *others, last = (_label(cell) for cell in table.cells(table.columns[0]))
        if others and last not in others and _SUMMARY.fullmatch(last):
            rejected = RejectedPoint(
                table.rows[-1].where, f"the label {last!r} marks a summary of the others"
            )
            return replace(table, rows=table.rows[:-1]), (rejected,)
    return table, ()


def _base_scores(table: SourceTable, chosen: dict[str, str]) -> list[str]:
    """Columns named `base_*` that hold numbers. `base_model` is more often a name."""
    columns = [each for each in table.columns if plain(each).startswith(BASE_SCORE)]
    return [
        plain(column)
        for column in columns
        if column not in chosen.values() and any(_SCORE.fullmatch(str(cell)) for cell in table.cells(column))
    ]


def _as_long_table(
    table: SourceTable, law: Law, chosen: dict[str, str], constants: dict[str, float]
) -> SourceTable:
    def lacks(role: str) -> bool:
        return role not in constants and not column_for(table, role, chosen)

    missing = [role for role in law.inputs if lacks(role) and (role != law.progress or lacks("step"))]
    return lengthen(table, missing[-1]) if missing and not table.is_log else table


def _read_table(reader: RoleReader, law: Law, query: Query) -> Measurements:
    table, limits = reader.table, (0.0, np.inf)
    needed = {role: reader.input(role) for role in (law.setup if query.models_of else law.inputs)}
    if not query.models_of:
        needed[law.outcome], limits = reader.outcome()
    origins = {role: reader.origins[role] for role in needed}
    columns = {role: np.full(len(table.rows), np.nan) for role in _EXTRAS}
    for role in _EXTRAS:
        with suppress(UserError):  # a column that the law does not use may hold anything
            if role not in needed and (values := reader.find(role)) is not None:
                columns[role] = np.where(values > 0, values, np.nan)
    columns |= needed

    kept = np.ones(len(table.rows), bool)
    for condition in query.where:
        kept &= _meets(condition, table, columns)
    if table.is_log and not query.models_of:
        # Most rows of a log have no evaluation. They are not measurements, so they do not count as rejected.
        column = origins[law.outcome].removeprefix("1 - ")
        kept &= np.array([row.values.get(column, "") != "" for row in table.rows])
    rejected: list[RejectedPoint] = []

    def reject(rows: Array, reason: str) -> None:
        rejected.extend(RejectedPoint(table.rows[at].where, reason) for at in np.flatnonzero(rows & kept))
        kept[rows] = False

    if table.is_log and law.progress in needed:
        reject(needed[law.progress] == 0, _UNTRAINED)
    for role, values in needed.items():
        faults = {"missing": np.isnan(values), "negative": values < (limits[0] if role == "score" else 0)}
        if role != "score" and not origins[role].startswith("1 - "):  # an accuracy may well be 0 or 1
            faults["zero"] = values == 0
        for fault, rows in faults.items():
            reject(rows, f"{role} is {fault}")
    groups = _labels(table, query.group) if query.group else [""] * len(kept)
    points = Points(columns, np.array(reader.run_names()), limits).where(kept)
    return Measurements(law, points, np.array(groups)[kept], origins, tuple(rejected))


def _joined(parts: list[Measurements], query: Query) -> Measurements:
    law, rejected = parts[0].law, tuple(row for part in parts for row in part.rejected)
    if not (parts := [part for part in parts if len(part.points)]):
        cause = _summary(rejected) or (["No row meets --where."] if query.where else [])
        raise UserError("\n".join([f"{', '.join(query.sources)} has no usable row.", *cause]))
    for line in _summary([row for row in rejected if row.reason != _UNTRAINED]):
        logger.warning("%s", line)
    origins = {role: list(dict.fromkeys(part.origins[role] for part in parts)) for role in parts[0].origins}
    if not query.models_of:
        _check_alike(law, parts, origins[law.outcome])
    if {part.points.limits for part in parts} == {(0, 1), (0, 100)}:
        parts = [replace(part, points=part.points.rescaled(law.outcome, 1)) for part in parts]
    return Measurements(
        law,
        Points.joined([part.points for part in parts]),
        np.concatenate([part.groups for part in parts]),
        {role: ", ".join(names) for role, names in origins.items()},
        rejected,
    )


def _check_alike(law: Law, parts: list[Measurements], outcomes: list[str]) -> None:
    in_steps = {part.points.counts(law.progress, "step") for part in parts}
    advice = "Give --set samples_per_step=N"
    if law.progress != "samples":
        advice += " and --set tokens_per_sample=N"
    if len(in_steps) > 1:
        raise UserError(f"Some sources count {law.progress}, and others only steps. {advice} for those.")
    if in_steps == {True}:
        logger.warning("Steps stand in for %s. %s to compare runs or plan a budget.", law.progress, advice)
    if len(outcomes) > 1:
        logger.warning("The sources measure different things: %s. --column picks one.", ", ".join(outcomes))


def _summary(rejected: Sequence[RejectedPoint]) -> list[str]:
    places = defaultdict(list)
    for row in rejected:
        places[row.reason].append(row.where)
    return [
        f"Left out {counted(len(rows), 'row')} where {reason}: {some_of(rows, '; ')}."
        for reason, rows in places.items()
    ]


def _meets(condition: str, table: SourceTable, columns: Values) -> Array:
    """Which rows meet a condition on a role or a column, such as `params<=32B` or `family=OPT`."""
    with located(f"--where {condition!r}"):
        if not (parts := re.fullmatch(rf"\s*(.+?)\s*({'|'.join(_COMPARISONS)})=?\s*(.+?)\s*", condition)):
            raise UserError("write a name, a comparison and a value, as in 'params<=32B' or family=OPT.")
        name, sign, wanted = parts.groups()
        if fold(name) in columns:
            values, limit = columns[fold(name)], _limit(wanted)
            if fold(name) == "params":  # 135M means the model of 134,515,008
                values = np.where((values > limit / SAME_SIZE) & (values < limit * SAME_SIZE), limit, values)
            return _COMPARISONS[sign](values, limit)
        if sign in ("=", "!="):
            return _COMPARISONS[sign](np.array(_labels(table, name)), _label(wanted))
        values = np.array([quantities.parse(label) for label in _labels(table, name)])
        return _COMPARISONS[sign](values, _limit(wanted))


def _limit(text: str) -> float:
    if math.isnan(number := quantities.parse(text)):
        raise UserError("compare with a number between -1e100 and 1e100.")
    return number


def _labels(table: SourceTable, name: str) -> list[str]:
    """Returns each row's value under `name`, which is a column or one of its run's settings."""
    if column := named(table, name):
        return [_label(cell) for cell in table.cells(column)]
    if fold(name) in table.settings or fold(name) == "run":
        return [_label(table.settings.get(fold(name), table.name))] * len(table.rows)
    closest = difflib.get_close_matches(name, [*table.columns, *table.settings], n=1, cutoff=0)[0]
    raise UserError(f"{table.name} has no column {name!r}. The nearest is {closest!r}.")


def _label(cell: Any) -> str:
    """One spelling for a number, so that 5 and 5.0 are one group."""
    text = "" if cell is None else str(cell).strip()
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return f"{number:.15g}"
    return text
