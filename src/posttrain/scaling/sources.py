"""Reads a source into tables. It may be a plain table, our own runs, or a log of `transformers`, TRL, verl,
Weights & Biases or TensorBoard."""

import functools
import itertools
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from posttrain.config.base import read_toml
from posttrain.core.errors import MANIFEST, UserError, refuse_newer
from posttrain.core.files import expanded
from posttrain.tables import MISSING, Row, column_names, fold, lookup, read_rows
from posttrain.tables.source import table_suffix
from posttrain.tables.text import first_lines, read_lines

logger = logging.getLogger(__name__)

METRICS, CONFIG, LABELS = "metrics.jsonl", "config.toml", "labels.json"
_EVENTS = "*tfevents*"
_TRAINER_STATE = "trainer_state.json"
_MAX_STEP_SECONDS = 1e12
"""A longer time for one step is taken to be damage, since it would spoil every later total."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_VERL_STEP = re.compile(r"(?<![\w/])step:(\d{1,15}) - ")
# A value may be wrapped, as in np.float64(0.5), and another process's output may follow it directly.
_VERL_METRIC = re.compile(r"(.+?):(?:[\w.]{1,20}\()?([-+]?\.?\d[\d.]*(?:[eE][-+]?\d+)?|[-+]?\w+)")
_WANDB_HEADING = re.compile(r"(.+) - (.+)")
_RECORD_FRAME_BYTES = 16
"""An event file has a length and two checksums around each record."""


@dataclass(frozen=True)
class SourceTable:
    name: str
    rows: list[Row]
    is_log: bool = False
    """Whether a trainer wrote it. A log holds one run, and most of its rows have no evaluation."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that the run was started with. They can group runs, but are never a law's input."""

    @functools.cached_property
    def columns(self) -> list[str]:
        return column_names(self.rows)

    def cells(self, column: str) -> list[Any]:
        cells = (row.values.get(column) if "." not in column else lookup(row, column) for row in self.rows)
        return [None if cell is MISSING else cell for cell in cells]


def read_source(source: str, expected: Collection[str], encoding: str | None = None) -> list[SourceTable]:
    """Returns a table for each run in a log or a folder, or for each file of measurements."""
    return [_unnested(table) for table in _tables(source, expected, encoding)]


def _tables(source: str, expected: Collection[str], encoding: str | None) -> list[SourceTable]:
    path = expanded(source)
    try:
        if source and path.is_dir() and (runs := _runs_in(path, encoding)) is not None:
            return runs
        if path.is_file() and (runs := _runs_of(path, encoding)) is not None:
            return runs
    except (EOFError, zlib.error, UnicodeError):
        pass  # `read_rows` meets the same damage, and explains it
    except OSError as error:
        raise UserError(f"{error.filename or source} cannot be read: {error.strerror or error}.") from None
    files = itertools.groupby(read_rows(source, expected=expected, encoding=encoding), lambda row: row.file)
    tables = [SourceTable(str(file or source), list(rows)) for file, rows in files]
    return [run for table in tables for run in wandb_runs(table) or [table]]


def _runs_in(folder: Path, encoding: str | None) -> list[SourceTable] | None:
    if ours := sorted(folder.rglob(METRICS)):
        return [run for metrics in ours for run in read_run(metrics.parent)]
    if states := list(folder.rglob(_TRAINER_STATE)):
        # Every checkpoint repeats the log so far, so each run's longest is the one to read.
        by_length = sorted(states, key=lambda state: state.stat().st_size)
        longest = {re.sub(r"[/\\]?checkpoint-\d+$", "", str(state.parent)): state for state in by_length}
        return [read_trainer_state(run, state, encoding) for run, state in sorted(longest.items())]
    if events := sorted(filter(Path.is_file, folder.rglob(_EVENTS)), key=lambda file: file.parent):
        runs = itertools.groupby(events, lambda file: file.parent)
        return [read_tensorboard(run, list(files)) for run, files in runs]
    return None


def _runs_of(file: Path, encoding: str | None) -> list[SourceTable] | None:
    if file.match(_EVENTS):
        return [read_tensorboard(file, [file])]
    if file.name == METRICS or (file.name == CONFIG and file.with_name(METRICS).is_file()):
        return read_run(file.parent)
    if table_suffix(file) == ".json" and '"log_history"' in "".join(first_lines(file, 50, encoding)):
        return [read_trainer_state(str(file), file, encoding)]
    if file.suffix == ".jsonl" and is_verl_record(next(read_rows(file, encoding=encoding))):
        return [SourceTable(str(file), whole_lines(file, encoding))]
    if table_suffix(file):
        return None
    if log := read_verl(file, encoding):
        return [log]
    if file.suffix.lower() in (".log", ".out"):
        raise UserError(f"{file} has no metric lines like verl's `step:1 - critic/score/mean:0.4 - ...`.")
    return None


def read_run(folder: Path) -> list[SourceTable]:
    """The run's table, or none if it has recorded nothing, as a failed job of a sweep may not have."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # metrics copied out of a run will do
        stored = json.loads((folder / MANIFEST).read_bytes())
        refuse_newer("run", stored["format"], folder, "give its measurements as a table")
    labels = {}
    if (folder / LABELS).is_file() and (folder / LABELS).read_bytes().strip() != b"{}":
        labels = next(read_rows(folder / LABELS)).values
    rows, elapsed = [], 0.0
    for row in whole_lines(folder / METRICS):
        if isinstance(seconds := row.values.get("seconds"), int | float) and 0 < seconds < _MAX_STEP_SECONDS:
            elapsed += seconds
        rows.append(replace(row, values=row.values | labels | {"elapsed_seconds": elapsed or None}))
    if not rows:
        logger.warning("%s has recorded no step, and is left out.", folder)
        return []
    settings = read_toml(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    return [SourceTable(str(folder), rows, is_log=True, settings=settings)]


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


def log_of(name: str, rows: Iterable[Row]) -> SourceTable:
    """Merges rows by step, since a log may write training and evaluation apart, or redo steps on resuming."""
    steps: dict[Any, Row] = {}
    redone = []
    for row in rows:
        step = row.values.get("step")
        step = step if isinstance(step, int | float | str) else row.where
        earlier = steps.get(step, row).values
        if any(earlier.get(key, value) != value for key, value in row.values.items() if value == value):
            redone.append(row)
        steps[step] = replace(row, values=earlier | row.values)
    if redone:
        logger.warning(
            "%s: %d steps are logged twice, as after a restart. The later values count.",
            *(redone[0].where, len(redone)),
        )
    return SourceTable(name, list(steps.values()), is_log=True)


def read_trainer_state(name: str, path: Path, encoding: str | None) -> SourceTable:
    """With an empty history, the file reads as one row, which is no measurement."""
    rows = read_rows(path, encoding=encoding)
    return log_of(name, (row for row in rows if "log_history" not in row.values))


def read_verl(path: Path, encoding: str | None) -> SourceTable | None:
    """The lines like `step:3 - critic/score/mean:0.41 - ...`, among whatever else the job printed."""
    rows = []
    # Processes that share a console cut into each other's progress bars, in the middle of a character.
    for number, line in enumerate(read_lines(path, encoding=encoding, lossy=True), 1):
        where, (_, *steps) = f"{path} line {number}", _VERL_STEP.split(_COLOUR.sub("", line))
        if steps and not line.endswith("\n"):
            logger.warning("%s has no line end, so its last value may be cut short, and is left out.", where)
            steps[-1] = steps[-1].rpartition(" - ")[0]
        for step, text in zip(steps[::2], steps[1::2], strict=True):
            metrics = filter(None, (_VERL_METRIC.match(part.strip()) for part in text.split(" - ")))
            rows.append(Row({"step": int(step)} | {metric[1]: metric[2] for metric in metrics}, where))
    return log_of(str(path), rows) if rows else None


def is_verl_record(row: Row) -> bool:
    """verl's `file` logger writes lines like `{"step": 3, "data": {"critic/score/mean": 0.41}}`."""
    return "step" in row.values and isinstance(row.values.get("data"), dict)


def _unnested(table: SourceTable) -> SourceTable:
    """Turns verl's records into a log with a column for each metric. Other tables stay as they are."""
    if not (table.rows and all(map(is_verl_record, table.rows))):
        return table
    rows = []
    for row in table.rows:
        outer = {name: value for name, value in row.values.items() if name != "data"}
        rows.append(replace(row, values=row.values["data"] | outer))
    return log_of(table.name, rows)


def wandb_runs(table: SourceTable) -> list[SourceTable]:
    """A chart's export has its x axis, and a column `RUN - METRIC` for each line."""
    headings = [heading for column in table.columns if (heading := _WANDB_HEADING.fullmatch(column))]
    shared = {column: column for column in table.columns if not _WANDB_HEADING.fullmatch(column)}
    if len(headings) < len(shared):
        return []
    runs: dict[str, dict[str, str]] = {}
    for heading in headings:
        repeats_axis = heading[2] == "_step" and "step" in map(fold, shared)
        if not (repeats_axis or heading[2].endswith(("__MIN", "__MAX"))):
            runs.setdefault(heading[1], dict(shared))[heading[2]] = heading[0]
    return [
        SourceTable(
            f"{table.name}: {run}",
            [
                Row({to: row.values.get(of) for to, of in columns.items()}, f"{row.where}, {run}")
                for row in table.rows
            ],
            is_log=True,
            settings={"run": run},
        )
        for run, columns in runs.items()
    ]


def read_tensorboard(name: Path, files: list[Path]) -> SourceTable:
    """A resumed run leaves several event files, whose names sort by time."""
    return log_of(str(name), (row for file in sorted(files) for row in _scalars(file)))


def _scalars(path: Path) -> Iterator[Row]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise UserError(f"Reading {path} needs TensorBoard: pip install tensorboard") from None

    size, read = path.stat().st_size, 0
    for record in RawEventFileLoader(str(path)).Load():
        read += len(record) + _RECORD_FRAME_BYTES
        event = Event.FromString(record)
        for value in event.summary.value:
            number = value.simple_value if value.HasField("simple_value") else None
            if value.HasField("tensor") and (tensor := make_ndarray(value.tensor)).shape == ():
                number = tensor.item() if tensor.dtype.kind in "fiu" else None
            if number is not None:
                yield Row({"step": event.step, value.tag: number}, f"{path} step {event.step}")
    if not read:
        raise UserError(f"{path} holds no TensorBoard events. Check that it was copied in full.")
    if read < size:  # the loader stops at the first bad record, and says nothing
        logger.warning(
            f"{path} is damaged or unfinished after step {event.step}. "
            f"The last {size - read:,} of its {size:,} bytes are left out."
        )
