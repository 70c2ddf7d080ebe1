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
from posttrain.tables.files import table_suffix
from posttrain.tables.row import Row

_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.]+([eE][-+]?\d+)?$)")


def write_rows(rows: Sequence[Row], path: Path) -> None:
    """The format is the one that `path` is named for; if it names none, that of the rows."""
    suffix = table_suffix(path) or own_suffix(rows[0])
    try:
        contents = _parquet(rows) if suffix == ".parquet" else _text(rows, suffix)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"These rows cannot be written as {suffix} ({error}). End --out in {own_suffix(rows[0])}."
        ) from None
    with explaining_storage_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_bytes(path, gzip.compress(contents, mtime=0) if path.suffix == ".gz" else contents)


def own_suffix(row: Row) -> str:
    if row.file is None:
        return ".parquet"
    return table_suffix(row.file) or (".csv" if row.header else ".jsonl")


def _text(rows: Sequence[Row], suffix: str) -> bytes:
    if suffix not in (".csv", ".tsv"):
        lines = [_json(row, one_line=suffix != ".json") for row in rows]
        text = "[\n" + ",\n".join(lines) + "\n]" if suffix == ".json" else "\n".join(lines)
        return f"{text}\n".encode()
    header = rows[0].header
    if header and own_suffix(rows[0]) == suffix and all(row.header == header for row in rows):
        text = "\n".join([header, *(row.text or "" for row in rows), ""])
    else:
        text = _delimited(rows, "," if suffix == ".csv" else "\t")
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # or Excel would guess the encoding


def _json(row: Row, one_line: bool) -> str:
    if row.text and not row.header and not (one_line and "\n" in row.text):
        return row.text
    return json.dumps(row.values, ensure_ascii=False)


def _delimited(rows: Sequence[Row], separator: str) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, dict | list | bytes):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and _FORMULA.match(value):
            raise ValueError(
                f"a spreadsheet would run {value[:20]!r} as a formula, and escaping would change it"
            )
        return value

    text, names = io.StringIO(), _names(rows)
    lines: list[list[Any]] = [names, *([row.values.get(name) for name in names] for row in rows)]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return text.getvalue()


def _parquet(rows: Sequence[Row]) -> bytes:
    import pyarrow as pa  # type: ignore[import-untyped]
    import pyarrow.parquet as pq  # type: ignore[import-untyped]

    own = rows[0].file and own_suffix(rows[0]) == ".parquet"
    columns = {name: [row.values.get(name) for row in rows] for name in _names(rows)}
    table = pa.Table.from_pydict(columns, pq.read_schema(rows[0].file) if own else None)
    pq.write_table(table, contents := io.BytesIO())
    return contents.getvalue()


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.values))
