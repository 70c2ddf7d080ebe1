"""Telling what kind of thing a source is."""

import itertools
import re
import zlib
from collections.abc import Collection
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.core.paths import expanded
from posttrain.scaling.reading import trainers
from posttrain.scaling.reading.run_folders import CONFIG, METRICS, read_run, whole_lines
from posttrain.scaling.reading.table import Table
from posttrain.tables import read_rows
from posttrain.tables.files import table_suffix
from posttrain.tables.text import first_lines

_EVENTS = "*tfevents*"
_TRAINER_STATE = "trainer_state.json"


def read_source(source: str, expected: Collection[str], encoding: str | None = None) -> list[Table]:
    """A table for each run in a log or a folder, or for each file of measurements."""
    return [
        run for table in _tables(source, expected, encoding) for run in trainers.verl_runs(table) or [table]
    ]


def _tables(source: str, expected: Collection[str], encoding: str | None) -> list[Table]:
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
    tables = [Table(str(file or source), list(rows)) for file, rows in files]
    return [run for table in tables for run in trainers.wandb_runs(table) or [table]]


def _runs_in(folder: Path, encoding: str | None) -> list[Table] | None:
    if ours := sorted(folder.rglob(METRICS)):
        return [run for metrics in ours for run in read_run(metrics.parent)]
    if states := list(folder.rglob(_TRAINER_STATE)):
        # Every checkpoint repeats the log so far, so each run's longest is the one to read.
        by_length = sorted(states, key=lambda state: state.stat().st_size)
        longest = {re.sub(r"[/\\]?checkpoint-\d+$", "", str(state.parent)): state for state in by_length}
        return [trainers.read_trainer_state(run, state, encoding) for run, state in sorted(longest.items())]
    if events := sorted(filter(Path.is_file, folder.rglob(_EVENTS)), key=lambda file: file.parent):
        runs = itertools.groupby(events, lambda file: file.parent)
        return [trainers.read_tensorboard(run, list(files)) for run, files in runs]
    return None


def _runs_of(file: Path, encoding: str | None) -> list[Table] | None:
    if file.match(_EVENTS):
        return [trainers.read_tensorboard(file, [file])]
    if file.name == METRICS or (file.name == CONFIG and file.with_name(METRICS).is_file()):
        return read_run(file.parent)
    if table_suffix(file) == ".json" and '"log_history"' in "".join(first_lines(file, 50, encoding)):
        return [trainers.read_trainer_state(str(file), file, encoding)]
    if file.suffix == ".jsonl" and trainers.is_verl_record(next(read_rows(file, encoding=encoding))):
        return [Table(str(file), whole_lines(file, encoding))]
    if table_suffix(file):
        return None
    if log := trainers.read_verl(file, encoding):
        return [log]
    if file.suffix.lower() in (".log", ".out"):
        raise UserError(f"{file} has no metric lines like verl's `step:1 - critic/score/mean:0.4 - ...`.")
    return None
