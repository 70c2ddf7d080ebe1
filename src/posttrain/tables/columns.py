"""Finding columns by name, whatever their case and spacing, and reading `--column ROLE=NAME`."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Final

from posttrain.core.errors import UserError
from posttrain.tables.row import Row

MISSING: Final = object()
"""What `lookup` gives for an absent column, as opposed to one that holds null."""


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """One spelling for "Final Answer", "final-answer" and "final_answer"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip()).casefold()


def lookup(row: Row, name: str) -> Any:
    """A column's value, or MISSING. Dots reach inside: `reward_model.ground_truth`, `turns.0.text`."""
    value = row.values.get(name, MISSING)
    return _descend(row.values, name, row.where) if value is MISSING else value


def _descend(value: Any, name: str, where: str) -> Any:
    whole = _child(value, name, where)  # a column's own name may hold dots
    if whole is not MISSING or "." not in name:
        return whole
    first, rest = name.split(".", 1)
    return _descend(_child(value, first, where), rest, where)


def _child(value: Any, name: str, where: str) -> Any:
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", name):
        return value[int(name)] if -len(value) <= int(name) < len(value) else MISSING
    if not isinstance(value, dict):
        return MISSING
    if name in value:
        return value[name]
    matches = _spellings(name, tuple(value))
    if len(matches) > 1:
        raise UserError(
            f"{where}: the columns {matches[0]!r} and {matches[1]!r} could both be {name!r}. "
            "Give the exact name with --column, or rename one."
        )
    return value[matches[0]] if matches else MISSING


@functools.lru_cache(maxsize=256)
def _spellings(name: str, keys: tuple[str, ...]) -> tuple[str, ...]:
    """Rows mostly share their columns, so these are searched once and not for each row."""
    return tuple(key for key in keys if fold(key) == fold(name))


def column_names(rows: Iterable[Row]) -> list[str]:
    """Every column of these rows, in order, with the fields of an object as dotted names."""
    names: list[str] = []
    for row in rows:
        for name, value in row.values.items():
            names += [f"{name}.{field}" for field in value] if value and isinstance(value, dict) else [name]
    return list(dict.fromkeys(names))


def parse_roles(columns: Sequence[str], roles: Sequence[str]) -> dict[str, str]:
    """Turn `ROLE=NAME` strings into a column name for each role that was given."""
    chosen: dict[str, str] = {}
    for column in columns:
        role, _, name = (part.strip() for part in column.partition("="))
        role = fold(role)
        if role not in roles or not name:
            raise UserError(
                f"--column {column!r}: write ROLE=NAME, where ROLE is {', '.join(roles[:-1])} or {roles[-1]}."
            )
        if chosen.setdefault(role, name) != name:
            raise UserError(f"--column names both {chosen[role]!r} and {name!r} as the {role}. Keep one.")
    return chosen
