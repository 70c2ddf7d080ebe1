"""The scores that rows can be ranked by, and which end of each is the better.

A folder of scores. Each metric appends to a log of its own, from which the other files are built.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import expanded
from posttrain.runs import OutputFolder
from posttrain.runs.output import Manifest, StepLog
from posttrain.tables import read_rows

Better = Literal["high", "low"]

ATTENTION = ("q", "k", "v", "o")
SPECTRAL: dict[str, Better] = {"nuclear_norm": "low", "effective_rank": "high"}
FIELDS: dict[str, Better] = {
    **{name + kind: better for kind in ("", "_residual", "_window") for name, better in SPECTRAL.items()},
    **dict.fromkeys(("ifd", "instag", "difficulty", "reward", "loss"), "high"),
}
GIVEN_BY = {
    "spectrum": "nuclear_norm",
    "ifd": "ifd",
    "instag": "instag",
    "difficulty": "difficulty",
    "reward": "reward",
}
"""The field that shows whether a metric gave a row a value."""


SCORES, LAYERS = "scores.jsonl", "layers.parquet"
LAYER_MEASURES = (
    "nuclear_norm",
    "effective_rank",
    "nuclear_norm_window",
    "effective_rank_window",
    "cosine_within",
    "cosine_next",
)
_LAYER_SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("layer", pa.int16()),
        ("projection", pa.string()),
        *((name, pa.float32()) for name in LAYER_MEASURES),
    ],
    metadata={"posttrain_format": "1"},
)
_LINES_AT_ONCE = 1 << 14


def part_of(folder: str | Path, metric: str) -> StepLog:
    return StepLog(expanded(folder) / "parts" / f"{metric}.jsonl", key="row")


class ScoreFolder(OutputFolder):
    def append(self, metric: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with self._writing(f"the {metric} scores"):
            part = part_of(self.path, metric)
            part.path.parent.mkdir(exist_ok=True)
            part.append(lines)

    def write_layers(self) -> None:
        lines = (
            {"row": row["row"]} | each
            for row in part_of(self.path, "spectrum")
            for each in row.get("layers", ())
        )
        with (
            self._writing(LAYERS),
            durable.replacing_file(self.path / LAYERS) as unfinished,
            pq.ParquetWriter(unfinished, _LAYER_SCHEMA) as file,
        ):
            while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
                file.write_table(pa.Table.from_pylist(batch, _LAYER_SCHEMA))

    def _has_work(self) -> bool:
        return any(path.stat().st_size for path in self.path.glob("parts/*.jsonl"))


@dataclass(frozen=True)
class StoredScores:
    """A finished folder, read back."""

    folder: Path
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    """Those that were not rejected."""

    @classmethod
    def read(cls, location: str | Path) -> Self:
        folder = expanded(location)
        folder = folder.parent if folder.name == SCORES else folder
        with explaining_storage_errors(f"read {folder}"):
            manifest = Manifest.read(folder)
        if manifest is None or manifest.command != "score":
            raise UserError(f"{folder} holds no scores. Name the --out folder of `posttrain score`.")
        if not (folder / SCORES).is_file():
            raise UserError(f"The scoring in {folder} is not finished. Run its command again.")
        return cls(folder, manifest.settings, list(_usable_lines(folder / SCORES)))

    def column(self, name: str) -> NDArray[np.float64]:
        """NaN where a row has no value."""
        try:
            return np.array([row.get(name) for row in self.rows], dtype=float)
        except (ValueError, TypeError):
            raise UserError(
                f"{self.folder / SCORES}: a value of {name} is not a number. Run `score` again to restore it."
            ) from None

    def has(self, name: str) -> bool:
        return any(row.get(name) is not None for row in self.rows)

    def layer_means(self) -> list[dict[str, Any]]:
        """For each projection and layer, the mean of each measure over the rows."""
        if not self.has("nuclear_norm"):
            return []
        try:
            table = pq.read_table(self.folder / LAYERS)
        except (OSError, ValueError):
            raise UserError(
                f"{self.folder / LAYERS} is missing or damaged. Run `score` again to restore it."
            ) from None
        means = table.group_by(["projection", "layer"], use_threads=False).aggregate(
            [(name, "mean") for name in LAYER_MEASURES]
        )
        means = means.rename_columns([name.removesuffix("_mean") for name in means.column_names])
        return means.sort_by([("projection", "ascending"), ("layer", "ascending")]).to_pylist()


def _usable_lines(path: Path) -> Iterator[dict[str, Any]]:
    for line in read_rows(path):
        if line.values.get("rejected"):
            continue
        if not all(
            isinstance(line.values.get(name), int) for name in ("row", "prompt_tokens", "response_tokens")
        ):
            raise UserError(f"{line.where} is not a row's scores. Run `score` again to restore it.")
        yield line.values
