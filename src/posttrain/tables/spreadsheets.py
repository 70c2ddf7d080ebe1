"""Reads CSV, TSV and workbooks, whose cells are all text and whose header may lie below a title."""

import csv
import datetime
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_ROW_CHARACTERS
from posttrain.core.text import some_of
from posttrain.tables.row import Row, fold, too_large
from posttrain.tables.splits import Split, choose_split, split_named_in
from posttrain.tables.text import read_lines

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

logger = logging.getLogger(__name__)


_HEADER_WITHIN = 50
"""How many lines are searched for the header."""
PADDING = " \t"
_SEPARATORS = ",;\t|"
_FENCE = "```"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_WORKBOOK_BYTES = 500_000_000
MAX_SHEET_CELLS = 50_000_000
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')

Record = tuple[str, list[str], str | None]
"""A record's place, its cells, and its text if the file is text."""


class Header(NamedTuple):
    evidence: tuple[int, bool, float]
    """How many expected names it has, whether it has several columns, and the share of rows as wide."""
    above: int
    """How many lines come before it."""


def _find_header(numbered: Iterable[tuple[int, list[str]]], expected: Collection[str]) -> Header:
    """Picks the record with most expected names, or else the first that is as full as a usual row."""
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


def _rows_under_header(records: Iterable[Record], path: Path, advice: str) -> Iterator[Row]:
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


def read_delimited(path: Path, expected: Collection[str], encoding: str | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = read_lines(path, encoding=encoding)
    sample = list(islice(lines, _HEADER_WITHIN))
    separators = _SEPARATORS
    if sample and (declared := re.fullmatch(r'"?sep=([^\w"\n])"?[,;\s]*', sample[0], re.IGNORECASE)):
        separators, sample[0] = declared[1], "\n"
    headers = {separator: _delimited_header(sample, separator, expected) for separator in separators}
    separator = max(headers, key=lambda each: headers[each].evidence)
    above = headers[separator].above
    if any(line.strip() for line in sample[:above]):
        logger.warning("%s: line %d is the header; skipped the text above it.", path, above + 1)

    records = _records(chain(sample[above:], lines), separator, path, above)
    if any(line.startswith(_FENCE) for line in sample[:above]):
        records = (record for record in records if record[2] is None or record[2].strip() != _FENCE)
    advice = f"Put double quotes around text that contains {separator!r}, and give every column a name."
    return _rows_under_header(records, path, advice)


def _delimited_header(sample: list[str], separator: str, expected: Collection[str]) -> Header:
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    records: list[tuple[int, list[str]]] = []
    start = 0
    with suppress(csv.Error):  # reported, with its line, when the rows are read
        for cells in reader:
            records.append((start, cells))
            start = reader.line_num
    return _find_header(records, expected)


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


def read_workbook(path: Path, split: Split | None, expected: Collection[str]) -> Iterator[Row]:
    from python_calamine import CalamineError

    try:
        _refuse_huge(path)
        sheet = _choose_sheet(path, split, expected)
    except (CalamineError, zipfile.BadZipFile, RuntimeError) as error:
        raise UserError(
            f"{path} cannot be read as an Excel workbook ({error}). Save it again as .xlsx, with no password."
        ) from None
    if sheet is None:
        return
    above = _sheet_header(sheet, expected).above
    if any(any(cells) for cells in islice(_cells(sheet), above)):
        logger.warning("%s: row %d is the header; skipped the text above it.", path, above + 1)
    numbered = islice(enumerate(_cells(sheet), 1), above, None)
    records = ((f"{path} row {number}", cells, None) for number, cells in numbered)
    yield from _rows_under_header(records, path, "Give every column a name.")


def _refuse_huge(path: Path) -> None:
    """A sheet is held whole, empty cells included, and calamine ends the process if memory runs out."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".bin"))]
        if sum(part.file_size for part in parts) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{path} unpacks to over {MAX_WORKBOOK_BYTES:,} bytes. Save the sheet as CSV.")
        for part in parts:
            with archive.open(part) as file:
                last = _LAST_CELL.search(file.read(4096))
            if last:
                width = sum((code - ord("A") + 1) * 26**place for place, code in enumerate(last[1][::-1]))
                if width * int(last[2]) > MAX_SHEET_CELLS:
                    raise UserError(
                        f"{path} has a sheet that ends at {(last[1] + last[2]).decode()}, over the limit of "
                        f"{MAX_SHEET_CELLS:,} cells. Delete stray rows and columns, or save the sheet as CSV."
                    )


def _choose_sheet(path: Path, split: Split | None, expected: Collection[str]) -> "CalamineSheet | None":
    """The sheet named for the split, or else the first with an expected column, or else the first."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [each.name for each in workbook.sheets_metadata if (each.typ, each.visible) == shown]
        sheets = [sheet for sheet in map(workbook.get_sheet_by_name, names) if sheet.start]
    if len(sheets) < 2:
        return sheets[0] if sheets else None

    candidates = [sheet for sheet in sheets if _sheet_header(sheet, expected).evidence[0]] or sheets
    by_split = {name: each for each in reversed(candidates) if (name := split_named_in(each.name))}
    if split and (name := choose_split(by_split, split)):
        chosen = by_split[name]
    else:
        unnamed = [sheet for sheet in candidates if not (split and split_named_in(sheet.name))]
        if not unnamed:
            found = some_of([repr(sheet.name) for sheet in sheets], ", ")
            raise UserError(f"{path} has no {split} sheet (found {found}). Save one as a file of its own.")
        chosen = unnamed[0]
    others = some_of([repr(sheet.name) for sheet in sheets if sheet is not chosen], ", ")
    logger.warning("%s: reading the sheet %r, and leaving out %s.", path, chosen.name, others)
    return chosen


def _sheet_header(sheet: "CalamineSheet", expected: Collection[str]) -> Header:
    first = sheet.start[0] if sheet.start else 0
    return _find_header(islice(enumerate(_cells(sheet)), first, first + _HEADER_WITHIN), expected)


def _cells(sheet: "CalamineSheet") -> Iterator[list[str]]:
    return ([_text(value) for value in values] for values in sheet.iter_rows())


def _text(value: Any) -> str:
    """Spells a cell as a spreadsheet shows it with no format: 5 and not 5.0, to 15 significant digits."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.15g}"
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
