"""A table's row, and the limits that every row is held to."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_NESTING, MAX_ROW_CHARACTERS


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    """By column name. Cells of CSV, TSV and workbooks are text; other formats keep their own types."""
    where: str
    """Such as "train.jsonl line 12" or "train.parquet row 3", counted from 1."""
    file: Path | None = field(default=None, compare=False)
    text: str | None = field(default=None, compare=False)
    """As it stands in a text file, so that it can be written out unchanged."""
    header: str | None = field(default=None, compare=False)
    """The line that names its columns, in CSV and TSV."""
    storage: Literal["json", "cells", "arrow"] = field(default="json", compare=False)
    """`cells` (CSV, workbooks) hold lists only as text. `arrow` gives an object every field that any has."""

    def __post_init__(self) -> None:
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
