"""Finds the header in the text cells of a CSV file or a sheet, and names the cells below it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from posttrain.core.errors import UserError
from posttrain.tables.columns import fold
from posttrain.tables.row import Row

HEADER_WITHIN = 50
"""How many lines are searched for the header."""

Record = tuple[str, list[str], str | None]
"""A record's place, its cells, and its text if the file is text."""


class Header(NamedTuple):
    evidence: tuple[int, bool, float]  # expected names in it; several columns; share of rows as wide
    above: int


def find_header(numbered: Iterable[tuple[int, list[str]]], expected: Collection[str]) -> Header:
    """The record with most of the expected names, or else the first that is as full as a usual row."""
    records = [record for record in numbered if _filled(record[1])]
    if not records:
        return Header((0, False, 0.0), 0)
    known = {fold(name) for name in expected}
    usual = Counter(_filled(cells) for _, cells in reversed(records)).most_common(1)[0][0]

    def likelihood(record: tuple[int, list[str]]) -> tuple[int, bool]:
        first, *rest = record[1]
        is_note = first.startswith("#") or first.rstrip().endswith(":")
        is_full = 1 + _filled(rest) >= usual  # pandas leaves its index column unnamed
        return len(known.intersection(map(fold, record[1]))), is_full and not is_note

    start, names = max(records, key=likelihood)
    as_wide = sum(len(cells) == len(names) for line, cells in records if line >= start) / len(records)
    return Header((likelihood((start, names))[0], len(names) > 1, as_wide), start)


def rows_under_header(records: Iterable[Record], path: Path, advice: str) -> Iterator[Row]:
    """The first record that is not empty is the header. `advice` is for a row that is wider than it."""
    names: list[str] = []
    for where, cells, text in records:
        if not any(map(str.strip, cells)):
            continue
        if not names:
            names, header = _names(cells, where), text
            written = cells[: len(names)]
            continue
        if len(cells) != len(names):
            if _filled(cells[len(names) :]):
                raise UserError(
                    f"{where}: the row has {len(cells)} cells, but the header has {len(names)} "
                    f"({', '.join(names)}). {advice}"
                )
            cells = (cells + [""] * len(names))[: len(names)]
        if cells != names and cells != written:  # files joined with `cat` repeat the header
            yield Row(dict(zip(names, cells, strict=True)), where, path, text, header, "cells")


def _names(cells: list[str], where: str) -> list[str]:
    while not cells[-1].strip():
        cells = cells[:-1]
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(f"{where}: the header has {count} columns named {name!r}. Give each its own name.")
    return names


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
