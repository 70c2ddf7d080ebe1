"""The logs of other trainers: `transformers` and TRL, verl, Weights & Biases, and TensorBoard."""

import re
from collections.abc import Iterator
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.scaling.reading.table import Table, log_of
from posttrain.tables import Row
from posttrain.tables.text import read_lines

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_VERL_STEP = re.compile(r"\bstep:(\d+) - (.*)")
_VERL_METRIC = re.compile(r"(.+):(?:np\.\w+\()?([-+\w.]+)\)?")
_WANDB_HEADING = re.compile(r"(.+) - (.+)")


def read_verl(path: Path) -> Table | None:
    """The lines like `step:3 - critic/score/mean:0.41 - ...`, among whatever else the job printed."""
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        if found := _VERL_STEP.search(_COLOUR.sub("", line)):
            metrics = (_VERL_METRIC.match(part.strip()) for part in found[2].split(" - "))
            values = {"step": int(found[1])} | {metric[1]: metric[2] for metric in metrics if metric}
            rows.append(Row(values, f"{path} line {number}"))
    return log_of(str(path), rows) if rows else None


def wandb_runs(table: Table) -> list[Table]:
    """A chart's export has its x axis, and a column `RUN - METRIC` for each line."""
    headings = [heading for column in table.columns if (heading := _WANDB_HEADING.fullmatch(column))]
    shared = {column: column for column in table.columns if not _WANDB_HEADING.fullmatch(column)}
    if len(headings) < len(shared):
        return []
    runs: dict[str, dict[str, str]] = {}
    for heading in headings:
        if not heading[2].endswith(("__MIN", "__MAX")):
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
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise UserError(f"Reading {path} needs TensorBoard: pip install tensorboard") from None

    found = False
    for event in EventFileLoader(str(path)).Load():
        found = True
        for value in event.summary.value:
            number = make_ndarray(value.tensor) if value.HasField("tensor") else None
            if number is not None and number.shape == () and number.dtype.kind in "fiu":
                yield Row({"step": event.step, value.tag: number.item()}, f"{path} step {event.step}")
    if not found:
        raise UserError(f"{path} holds no TensorBoard events. Check that it was copied in full.")
