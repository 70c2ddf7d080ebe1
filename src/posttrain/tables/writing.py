"""Writes rows back: letter for letter in the format that they came from, or else converted."""

import csv
import gzip
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.tables.arrow import parquet_bytes
from posttrain.tables.row import Row
from posttrain.tables.source import WRITTEN_SUFFIXES, table_suffix
from posttrain.tables.spreadsheets import PADDING

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.]+([eE][-+]?\d+)?$)")
# A copy adds nothing to its source, so there a list's "- item" may stay, and only what computes may not.
_ACTIVE_FORMULA = re.compile(r"\s*(=|[-+@](.*\w\w\(|[^|]*\|.*!))", re.DOTALL)


def write_rows(rows: Sequence[Row], path: Path, *, for_people: bool = True) -> None:
    """Writes the format that the suffix of `path` names, or else the rows' own.

    With `for_people`, CSV and TSV may hold no formula, because a spreadsheet would run it.
    """
    suffix = table_suffix(path) or own_suffix(rows[0])
    if suffix not in WRITTEN_SUFFIXES:
        raise UserError(f"--out: {suffix} files are read but not written. End it in {own_suffix(rows[0])}.")
    if for_people and suffix in _SEPARATORS:
        _refuse_formulas(rows, _ACTIVE_FORMULA if _is_copy(rows, suffix) else _FORMULA)
    try:
        contents = parquet_bytes(rows, _names(rows)) if suffix == ".parquet" else _text(rows, suffix)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"These rows cannot be written as {suffix} ({error}). End --out in {own_suffix(rows[0])}."
        ) from None
    with explaining_storage_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_bytes(path, gzip.compress(contents, mtime=0) if path.suffix == ".gz" else contents)


def own_suffix(row: Row) -> str:
    """The row's own format, or the nearest one that is written."""
    if row.file is None or row.storage == "arrow":
        return ".parquet"
    suffix = table_suffix(row.file)
    if suffix and suffix in WRITTEN_SUFFIXES:
        return suffix
    return ".csv" if row.storage == "cells" or row.header else ".jsonl"


def _refuse_formulas(rows: Sequence[Row], formula: re.Pattern[str]) -> None:
    for row in rows:
        for name, value in row.values.items():
            for cell in (name, value):
                if isinstance(cell, str) and formula.match(cell):
                    raise UserError(
                        f"{row.where}, column {name!r}: a spreadsheet would run {cell[:20]!r} as a formula, "
                        "and escaping would change it. End --out in .jsonl."
                    )


def _is_copy(rows: Sequence[Row], suffix: str) -> bool:
    header = rows[0].header
    return bool(header) and own_suffix(rows[0]) == suffix and all(row.header == header for row in rows)


def _text(rows: Sequence[Row], suffix: str) -> bytes:
    if suffix not in _SEPARATORS:
        lines = [_json(row, one_line=suffix != ".json") for row in rows]
        text = "[\n" + ",\n".join(lines) + "\n]" if suffix == ".json" else "\n".join(lines)
        return f"{text}\n".encode()
    if _is_copy(rows, suffix):
        text = "\n".join([rows[0].header or "", *(row.text or "" for row in rows), ""])
    else:
        text = _delimited(rows, _SEPARATORS[suffix])
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # or Excel would guess the encoding


def _json(row: Row, one_line: bool) -> str:
    if row.text and not row.header and not (one_line and "\n" in row.text):
        return row.text
    return json.dumps(row.values, ensure_ascii=False)


def _delimited(rows: Sequence[Row], separator: str) -> str:
    def cell(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bytes) else value

    text, names = io.StringIO(), _names(rows)
    lines: list[list[Any]] = [names, *([row.values.get(name) for name in names] for row in rows)]
    plain = csv.writer(text, delimiter=separator, lineterminator="\n")
    quoted = csv.writer(text, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for line in lines:  # Spaces at the ends of a cell are text only if it is quoted.
        is_padded = any(isinstance(value, str) and value != value.strip(PADDING) for value in line)
        (quoted if is_padded else plain).writerow(map(cell, line))
    return text.getvalue()


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.values))
