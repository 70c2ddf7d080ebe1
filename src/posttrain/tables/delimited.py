"""Rows of CSV and TSV, with the separator found from the first lines."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_ROW_CHARACTERS
from posttrain.tables.cells import HEADER_WITHIN, Header, Record, find_header, rows_under_header
from posttrain.tables.row import Row, too_large
from posttrain.tables.text import read_lines

logger = logging.getLogger(__name__)

PADDING = " \t"
_SEPARATORS = ",;\t|"
_FENCE = "```"


def read_delimited(path: Path, expected: Collection[str], encoding: str | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = read_lines(path, encoding=encoding)
    sample = list(islice(lines, HEADER_WITHIN))
    separators = _SEPARATORS
    if sample and (declared := re.fullmatch(r'"?sep=([^\w"\n])"?[,;\s]*', sample[0], re.IGNORECASE)):
        separators, sample[0] = declared[1], "\n"
    headers = {separator: _header(sample, separator, expected) for separator in separators}
    separator = max(headers, key=lambda each: headers[each].evidence)
    above = headers[separator].above
    if any(line.strip() for line in sample[:above]):
        logger.warning("%s: line %d is the header; skipped the text above it.", path, above + 1)

    records = _records(chain(sample[above:], lines), separator, path, above)
    if any(line.startswith(_FENCE) for line in sample[:above]):
        records = (record for record in records if (record[2] or "").strip() != _FENCE)
    advice = f"Put double quotes around text that contains {separator!r}, and give every column a name."
    return rows_under_header(records, path, advice)


def _header(sample: list[str], separator: str, expected: Collection[str]) -> Header:
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    records: list[tuple[int, list[str]]] = []
    start = 0
    with suppress(csv.Error):  # reported, with its line, when the rows are read
        for cells in reader:
            records.append((start, cells))
            start = reader.line_num
    return find_header(records, expected)


def _records(lines: Iterable[str], separator: str, path: Path, above: int) -> Iterator[Record]:
    consumed: list[str] = []
    size = 0

    def noted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            consumed.append(line)
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise too_large(where)
            yield line

    reader = csv.reader(noted(), delimiter=separator, skipinitialspace=True, strict=True)
    place = f"{path} line"
    where = f"{place} {above + 1}"
    try:
        for cells in reader:
            text = "".join(consumed).removesuffix("\n")
            yield where, _unpadded(cells, text), text
            consumed.clear()
            size, where = 0, f"{place} {above + reader.line_num + 1}"
    except csv.Error:
        raise UserError(
            f"{where}: a cell opens with a double quote but does not end with one. "
            'Quote the whole cell, and write each quote inside it as "".'
        ) from None


def _unpadded(cells: list[str], text: str) -> list[str]:
    """Strip the cells that are not quoted. `csv` does not say which, so each is found in the text."""
    stripped = [cell.strip(PADDING) for cell in cells]
    if stripped == cells or '"' not in text:
        return stripped
    at = 0
    for index, cell in enumerate(cells):
        while text.startswith(" ", at):
            at += 1
        if text.startswith('"', at):
            stripped[index] = cell
            at += cell.count('"') + len('""')
        at += len(cell) + 1
    return stripped
