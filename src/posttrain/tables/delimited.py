"""Rows of CSV and TSV, with the separator and the header found from the first lines."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_ROW_CHARACTERS
from posttrain.tables.columns import fold
from posttrain.tables.row import Row, too_large
from posttrain.tables.text import read_lines

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 50
_FENCE = "```"


class _Header(NamedTuple):
    evidence: tuple[int, bool, float]  # expected names in it; several columns; share of rows as wide
    separator: str
    lines_above: int


def read_delimited(path: Path, expected: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = read_lines(path)
    sample = list(islice(lines, _SAMPLE_LINES))
    separators = _SEPARATORS
    if sample and (declared := re.fullmatch(r'"?sep=([^\w"\n])"?[,;\s]*', sample[0], re.IGNORECASE)):
        separators, sample[0] = declared[1], "\n"
    known = {fold(name) for name in expected}
    header = max((_find_header(sample, s, known) for s in separators), key=lambda found: found.evidence)
    if any(line.strip() for line in sample[: header.lines_above]):
        logger.warning("%s: line %d is the header; skipped the text above it.", path, header.lines_above + 1)

    body = chain(sample[header.lines_above :], lines)
    is_fenced = any(line.startswith(_FENCE) for line in sample[: header.lines_above])
    names: list[str] = []
    for where, cells, text in _records(body, header, path):
        if is_fenced and text.strip() == _FENCE:
            continue
        if not names:
            names, header_text = _names(cells, where), text
        elif any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{where}: the row has {len(cells)} cells, but the header has {len(names)} "
                f"({', '.join(names)}). Put double quotes around text that contains {header.separator!r}, "
                "and give every column a name."
            )
        elif [cell.strip() for cell in cells] != names:  # files joined with `cat` repeat the header
            yield Row(
                dict(zip(names, cells + [""] * len(names), strict=False)), where, path, text, header_text
            )


def _find_header(sample: list[str], separator: str, known: set[str]) -> _Header:
    """The record with most of the expected names, or else the first that is as full as a usual row."""
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    records: list[tuple[int, list[str]]] = []
    start = 0
    with suppress(csv.Error):  # reported, with its line, when the rows are read
        for cells in reader:
            if _filled(cells):
                records.append((start, cells))
            start = reader.line_num
    if not records:
        return _Header((0, False, 0.0), separator, 0)

    usual = Counter(_filled(cells) for _, cells in reversed(records)).most_common(1)[0][0]

    def likelihood(record: tuple[int, list[str]]) -> tuple[int, bool]:
        first, *rest = record[1]
        is_note = first.startswith("#") or first.rstrip().endswith(":")
        is_full = 1 + _filled(rest) >= usual  # pandas leaves its index column unnamed
        return len(known.intersection(map(fold, record[1]))), is_full and not is_note

    start, names = max(records, key=likelihood)
    as_wide = sum(len(cells) == len(names) for line, cells in records if line >= start) / len(records)
    return _Header((likelihood((start, names))[0], len(names) > 1, as_wide), separator, start)


def _records(lines: Iterable[str], header: _Header, path: Path) -> Iterator[tuple[str, list[str], str]]:
    """Each record's place, cells and text."""
    consumed: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line

    reader = csv.reader(noted(), delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        consumed.clear()
        where = f"{path} line {header.lines_above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise UserError(
                f"{where}: a cell opens with a double quote but does not end with one. "
                'Quote the whole cell, and write each quote inside it as "".'
            ) from None
        if cells is None:
            return
        if _filled(cells):
            yield where, cells, "".join(consumed).removesuffix("\n")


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
