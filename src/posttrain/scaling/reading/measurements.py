"""Gathers the sources into points, and accounts for every row that is left out."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from posttrain.core.errors import UserError
from posttrain.core.words import counted, some_of
from posttrain.scaling.law import Law
from posttrain.scaling.laws import BASE_SCORE, law_named
from posttrain.scaling.points import Array, Points
from posttrain.scaling.reading import roles, selection
from posttrain.scaling.reading.numbers import RATES, Numbers
from posttrain.scaling.reading.sources import read_source
from posttrain.scaling.reading.table import Table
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
"""Kept where a source has them. They turn a plan into steps and hours."""
_UNTRAINED = "training had not begun"
_SCORE = re.compile(r"[\d.,\s]+%?")


@dataclass(frozen=True)
class Request:
    sources: Sequence[str]
    law: str
    column: Sequence[str] = ()
    constants: Sequence[str] = ()
    where: Sequence[str] = ()
    group: str | None = None
    models_of: Law | None = None
    """Read only what is fixed for a run under this law: the sources list models, not measurements."""
    encoding: str | None = None


@dataclass(frozen=True)
class Rejected:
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
    rejected: tuple[Rejected, ...]


def read_measurements(request: Request) -> Measurements:
    given = [
        fold(text.partition("=")[0].rpartition(":")[2]) for text in (*request.column, *request.constants)
    ]
    bases = [role for role in given if role.startswith(BASE_SCORE)]
    known = list(dict.fromkeys([*roles.NAMES, *bases]))
    chosen = parse_roles(request.column, known)
    constants = [selection.Constant.parse(text, [*known, *RATES]) for text in request.constants]

    for (run, role), count in Counter((each.run, each.role) for each in set(constants)).items():
        if count > 1:
            used = next(each.value for each in reversed(constants) if (each.run, each.role) == (run, role))
            logger.warning("--set gives %s %d values. The last is used: %g.", role, count, used)

    expected = [*chosen.values(), *(name for names in roles.NAMES.values() for name in names)]
    found = {
        table.name: table
        for source in request.sources
        for table in read_source(source, expected, request.encoding)
    }
    if not (tables := [table for table in found.values() if table.rows]):
        raise UserError(f"{', '.join(request.sources)} holds no measurements yet.")
    for constant in constants:
        if not any(constant.run in name for name in found):
            raise UserError(f"--set: no run has {constant.run!r} in its name. The runs: {', '.join(found)}.")

    law = request.models_of or law_named(request.law, bases + _base_scores(tables[0], chosen))
    if law.name == "mllm-open-model" and len(law.setup) == 1:
        raise UserError(
            f"{tables[0].name} has no scores of the base models. Start their column names with base_, "
            "or name them, as in --column base_reasoning=GSM8K."
        )
    parts = []
    for table in tables:
        own = {constant.role: constant.value for constant in constants if constant.run in table.name}
        part = _read_table(Numbers(_long(table, law, chosen, own), law, chosen, own), law, request)
        if len(tables) > 1 or table.is_log:
            names = np.array([f"{table.name} {run}".strip() for run in part.points.run], str)
            part = replace(part, points=replace(part.points, run=names))
        parts.append(part)
    return _joined(parts, request)


def _base_scores(table: Table, chosen: dict[str, str]) -> list[str]:
    """Columns named `base_*` that hold numbers. `base_model` is more often a name."""
    columns = [each for each in table.columns if roles.plain(each).startswith(BASE_SCORE)]
    return [
        roles.plain(column)
        for column in columns
        if column not in chosen.values() and any(_SCORE.fullmatch(str(cell)) for cell in table.cells(column))
    ]


def _long(table: Table, law: Law, chosen: dict[str, str], constants: dict[str, float]) -> Table:
    def lacks(role: str) -> bool:
        return role not in constants and not roles.column_for(table, role, chosen)

    missing = [role for role in law.inputs if lacks(role) and (role != law.progress or lacks("step"))]
    return roles.lengthen(table, missing) if missing and not table.is_log else table


def _read_table(numbers: Numbers, law: Law, request: Request) -> Measurements:
    table, limits = numbers.table, (0.0, np.inf)
    needed = {role: numbers.input(role, law) for role in (law.setup if request.models_of else law.inputs)}
    if not request.models_of:
        needed[law.outcome], limits = numbers.outcome(law)
    origins = {role: numbers.origins[role] for role in needed}
    columns = {role: np.full(len(table.rows), np.nan) for role in _EXTRAS}
    for role in _EXTRAS:
        with suppress(UserError):  # a column that the law does not use may hold anything
            if role not in needed and (values := numbers.find(role)) is not None:
                columns[role] = np.where(values > 0, values, np.nan)
    columns |= needed

    kept = np.ones(len(table.rows), bool)
    for condition in request.where:
        kept &= selection.meets(condition, table, columns)
    if table.is_log and not request.models_of:
        kept &= _logged(numbers, origins[law.outcome])
    rejected: list[Rejected] = []

    def reject(rows: Array, reason: str) -> None:
        rejected.extend(Rejected(table.rows[at].where, reason) for at in np.flatnonzero(rows & kept))
        kept[rows] = False

    if table.is_log and law.progress in needed:
        reject(needed[law.progress] == 0, _UNTRAINED)
    for role, values in needed.items():
        faults = {"missing": np.isnan(values), "negative": values < (limits[0] if role == "score" else 0)}
        if role != "score" and not origins[role].startswith("1 - "):  # an accuracy may well be 0 or 1
            faults["zero"] = values == 0
        for fault, rows in faults.items():
            reject(rows, f"{role} is {fault}")
    groups = selection.labels(table, request.group) if request.group else [""] * len(kept)
    points = Points(columns, np.array(numbers.run_names()), limits).where(kept)
    return Measurements(law, points, np.array(groups)[kept], origins, tuple(rejected))


def _logged(numbers: Numbers, origin: str) -> Array:
    """The rows of a log where the outcome was written down, whatever became of it."""
    column = origin.removeprefix("1 - ")
    return np.array([row.values.get(column, "") != "" for row in numbers.table.rows])


def _joined(parts: list[Measurements], request: Request) -> Measurements:
    law, rejected = parts[0].law, tuple(row for part in parts for row in part.rejected)
    if not (parts := [part for part in parts if len(part.points)]):
        cause = _summary(rejected) or (["No row meets --where."] if request.where else [])
        raise UserError("\n".join([f"{', '.join(request.sources)} has no usable row.", *cause]))
    for line in _summary([row for row in rejected if row.reason != _UNTRAINED]):
        logger.warning("%s", line)
    origins = {role: list(dict.fromkeys(part.origins[role] for part in parts)) for role in parts[0].origins}
    if not request.models_of:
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
    advice = "Give --set samples_per_step=N" + " and --set tokens_per_sample=N" * (law.progress != "samples")
    if len(in_steps) > 1:
        raise UserError(f"Some sources count {law.progress}, and others only steps. {advice} for those.")
    if in_steps == {True}:
        logger.warning("Steps stand in for %s. %s to compare runs or plan a budget.", law.progress, advice)
    if len(outcomes) > 1:
        logger.warning("The sources measure different things: %s. --column picks one.", ", ".join(outcomes))


def _summary(rejected: Sequence[Rejected]) -> list[str]:
    places = defaultdict(list)
    for row in rejected:
        places[row.reason].append(row.where)
    return [
        f"Left out {counted(len(rows), 'row')} where {reason}: {some_of(rows, '; ')}."
        for reason, rows in places.items()
    ]
