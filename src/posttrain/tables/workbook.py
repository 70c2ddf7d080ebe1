"""Rows of one sheet of an Excel or OpenDocument workbook, with each cell as text."""

import datetime
import logging
import re
import zipfile
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posttrain.core.errors import UserError
from posttrain.core.words import some_of
from posttrain.tables.cells import HEADER_WITHIN, Header, find_header, rows_under_header
from posttrain.tables.row import Row
from posttrain.tables.splits import Split, choose_split, split_named_in

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

logger = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_WORKBOOK_BYTES = 500_000_000
MAX_SHEET_CELLS = 50_000_000
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')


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
    above = _header(sheet, expected).above
    if any(any(cells) for cells in islice(_cells(sheet), above)):
        logger.warning("%s: row %d is the header; skipped the text above it.", path, above + 1)
    numbered = islice(enumerate(_cells(sheet), 1), above, None)
    records = ((f"{path} row {number}", cells, None) for number, cells in numbered)
    yield from rows_under_header(records, path, "Give every column a name.")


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

    candidates = [sheet for sheet in sheets if _header(sheet, expected).evidence[0]] or sheets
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


def _header(sheet: "CalamineSheet", expected: Collection[str]) -> Header:
    first = sheet.start[0] if sheet.start else 0
    return find_header(islice(enumerate(_cells(sheet)), first, first + HEADER_WITHIN), expected)


def _cells(sheet: "CalamineSheet") -> Iterator[list[str]]:
    return ([_text(value) for value in values] for values in sheet.iter_rows())


def _text(value: Any) -> str:
    """As a spreadsheet shows a cell that has no format: 5 and not 5.0, to 15 significant digits."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.15g}"
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
