"""A table's row, whose columns are found by name, whatever their case and spacing."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_NESTING, MAX_ROW_CHARACTERS


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    """The cells by column name. CSV, TSV and workbooks give text; other formats keep their own types."""
    where: str
    """The row's place for messages, such as "train.jsonl line 12", counted from 1."""
    file: Path | None = field(default=None, compare=False)
    text: str | None = field(default=None, compare=False)
    """The row as it stands in a text file, so that it can be written out unchanged."""
    header: str | None = field(default=None, compare=False)
    """The line that names its columns, in CSV and TSV."""
    storage: Literal["json", "cells", "arrow"] = field(default="json", compare=False)
    """`cells` (CSV, workbooks) hold lists only as text. `arrow` gives an object every field that any has."""

    def __post_init__(self) -> None:
        """Refuses a row that is over the limit of size or of nesting."""
        text = self.text
        if text and len(text) <= MAX_ROW_CHARACTERS and text.count("{") + text.count("[") < MAX_NESTING:
            return  # Values are no longer or deeper than the text that they were parsed from.
        size = 0
        level: list[Any] = [self.values]
        for _ in range(MAX_NESTING + 1):
            inside: list[Any] = []
            for value in level:
                if isinstance(value, (str, bytes)):
                    size += len(value)
                elif isinstance(value, dict):
                    inside.extend(value.values())
                elif isinstance(value, (list, tuple)):
                    inside.extend(value)
            size += len(inside)
            if size > MAX_ROW_CHARACTERS:
                raise too_large(self.where)
            if not inside:
                return
            level = inside
        raise too_deep(self.where)


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Check for an unclosed quote or missing line breaks, or remove the row."
    )


def too_deep(where: str) -> UserError:
    return UserError(
        f"{where}: the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten or remove it."
    )


MISSING: Final = object()
"""What `lookup` gives for an absent column, as opposed to one that holds null."""


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Gives one spelling for "Final Answer", "final-answer" and "final_answer"."""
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
