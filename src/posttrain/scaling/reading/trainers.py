"""The logs of other trainers: `transformers` and TRL, verl, Weights & Biases, and TensorBoard."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.scaling.reading.table import Table, log_of
from posttrain.tables import Row, fold, read_rows
from posttrain.tables.text import read_lines

logger = logging.getLogger(__name__)

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_VERL_STEP = re.compile(r"(?<![\w/])step:(\d{1,15}) - ")
# A value may be wrapped, as in np.float64(0.5), and another process's output may follow it directly.
_VERL_METRIC = re.compile(r"(.+?):(?:[\w.]{1,20}\()?([-+]?\.?\d[\d.]*(?:[eE][-+]?\d+)?|[-+]?\w+)")
_WANDB_HEADING = re.compile(r"(.+) - (.+)")
_RECORD_FRAME_BYTES = 16
"""An event file has a length and two checksums around each record."""


def read_trainer_state(name: str, path: Path, encoding: str | None) -> Table:
    """With an empty history, the file reads as one row, which is no measurement."""
    return log_of(
        name, (row for row in read_rows(path, encoding=encoding) if "log_history" not in row.values)
    )


def read_verl(path: Path, encoding: str | None) -> Table | None:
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


def verl_runs(table: Table) -> list[Table]:
    if not (table.rows and all(map(is_verl_record, table.rows))):
        return []
    rows = (
        replace(
            row,
            values=row.values["data"] | {name: value for name, value in row.values.items() if name != "data"},
        )
        for row in table.rows
    )
    return [log_of(table.name, rows)]


def wandb_runs(table: Table) -> list[Table]:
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
        Table(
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


def read_tensorboard(name: Path, files: list[Path]) -> Table:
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
