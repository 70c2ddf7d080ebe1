"""Our own runs."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.core.formats import MANIFEST, refuse_newer
from posttrain.core.toml import read_toml
from posttrain.scaling.reading.table import Table
from posttrain.tables import Row, read_rows

logger = logging.getLogger(__name__)

METRICS, CONFIG, LABELS = "metrics.jsonl", "config.toml", "labels.json"
_AGES = 1e12
"""Seconds that no step takes. A damaged time would spoil every later total."""


def read_run(folder: Path) -> list[Table]:
    """The run's table, or none if it has recorded nothing, as a failed job of a sweep may not have."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # metrics copied out of a run will do
        stored = json.loads((folder / MANIFEST).read_bytes())
        refuse_newer("run", stored["format"], folder, "give its measurements as a table")
    labels = {}
    if (folder / LABELS).is_file() and (folder / LABELS).read_bytes().strip() != b"{}":
        labels = next(read_rows(folder / LABELS)).values
    rows, elapsed = [], 0.0
    for row in whole_lines(folder / METRICS):
        if isinstance(seconds := row.values.get("seconds"), int | float) and 0 < seconds < _AGES:
            elapsed += seconds
        rows.append(replace(row, values=row.values | labels | {"elapsed_seconds": elapsed or None}))
    if not rows:
        logger.warning("%s has recorded no step, and is left out.", folder)
        return []
    settings = read_toml(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    return [Table(str(folder), rows, is_log=True, settings=settings)]


def whole_lines(path: Path, encoding: str | None = None) -> list[Row]:
    """A run that is still going, or was killed, may end in half a line."""
    rows: list[Row] = []
    try:
        for row in read_rows(path, encoding=encoding):
            rows.append(row)
    except UserError:
        *whole, torn = path.read_bytes().split(b"\n")
        if len(rows) < sum(bool(line.strip()) for line in whole):
            raise
        if torn:
            logger.warning("%s: the last line is unfinished, and is left out.", path)
    return rows
