"""A folder of scores: its fields, its files, and the fingerprints that tie each line to its source row.

Each metric appends to a log of its own in parts/, from which scores.jsonl and the other files are built.
"""

import base64
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import expanded
from posttrain.data import Conversation, Conversations, Problems, Reading, Rejected, UnusableRow
from posttrain.data.messages import as_messages
from posttrain.runs import OutputFolder
from posttrain.runs.output import Manifest, StepLog
from posttrain.tables import Split, read_rows

logger = logging.getLogger(__name__)

Better = Literal["high", "low"]

ATTENTION = ("q", "k", "v", "o")
SPECTRAL: dict[str, Better] = {"nuclear_norm": "low", "effective_rank": "high"}
FIELDS: dict[str, Better] = {
    **{name + kind: better for kind in ("", "_residual", "_window") for name, better in SPECTRAL.items()},
    **dict.fromkeys(("ifd", "instag", "difficulty", "reward", "loss"), "high"),
    **dict.fromkeys(("similarity", "pass_rate", "mean_reward", "reward_std"), "high"),
}
"""The scores that rows can be ranked by, and which end of each is the better."""

VECTOR_METRICS = ("hidden", "gradient")
"""These give each row a unit vector, and no field. METRIC.npy holds them, with zeros where a row has none."""
Vectors = NDArray[np.floating]

SCORES, LAYERS, SIMILARITIES = "scores.jsonl", "layers.parquet", "similarities"
LAYER_MEASURES = (*SPECTRAL, *(f"{name}_window" for name in SPECTRAL), "cosine_within", "cosine_next")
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
_ROWS_PER_TERM = 4


def part_of(folder: str | Path, metric: str) -> StepLog:
    return StepLog(expanded(folder) / "parts" / f"{metric}.jsonl", key="row")


class ScoreFolder(OutputFolder):
    def append(self, metric: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with self._writing(f"the {metric} scores"):
            part = part_of(self.path, metric)
            part.path.parent.mkdir(exist_ok=True)
            part.append(lines)

    def write_layers(self) -> None:
        rows = part_of(self.path, "spectrum")
        lines = ({"row": row["row"]} | each for row in rows for each in row.get("layers", ()))
        with (
            self._writing(LAYERS),
            durable.replacing_file(self.path / LAYERS) as unfinished,
            pq.ParquetWriter(unfinished, _LAYER_SCHEMA) as file,
        ):
            while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
                file.write_table(pa.Table.from_pylist(batch, _LAYER_SCHEMA))

    def write_vectors(self, metric: str, rows: int) -> Vectors:
        """Gathers a metric's vectors from its log, and returns them as [rows, width]."""
        lines = (line for line in part_of(self.path, metric) if "vector" in line)
        first = list(itertools.islice(lines, 1))
        with self._array(metric, (rows, len(decoded(first[0]["vector"])) if first else 1)) as vectors:
            for line in itertools.chain(first, lines):
                vectors[line["row"]] = decoded(line["vector"])
        return _mapped(self.path, metric)

    def write_similarities(self, vectors: Vectors, aims: Vectors) -> NDArray[np.float64]:
        """Stores each row's cosine with each row of the target, and returns its highest, or NaN."""
        with self._array(SIMILARITIES, (len(vectors), len(aims)), np.float32) as cosines:
            for rows in (slice(at, at + _LINES_AT_ONCE) for at in range(0, len(vectors), _LINES_AT_ONCE)):
                cosines[rows] = vectors[rows].astype(np.float32) @ aims.T if vectors[rows].any() else 0
            return np.where(vectors.any(axis=1), cosines.max(axis=1), np.nan).astype(float)

    @contextmanager
    def _array(self, name: str, shape: tuple[int, int], dtype: type = np.float16) -> Iterator[Vectors]:
        """Is filled in memory, since a mapped file kills the process if the disk runs out."""
        array: Vectors = np.zeros(shape, dtype)
        yield array
        with (
            self._writing(f"{name}.npy"),
            durable.replacing_file(self.path / f"{name}.npy") as unfinished,
            unfinished.open("wb") as file,
        ):
            np.save(file, array)

    def _has_work(self) -> bool:
        return any(path.stat().st_size for path in self.path.glob("parts/*.jsonl"))


def encoded(vector: Vectors) -> str:
    return base64.b64encode(vector.astype("<f2").tobytes()).decode()


def decoded(text: str) -> Vectors:
    return np.frombuffer(base64.b64decode(text), "<f2")


def _mapped(folder: Path, name: str) -> Vectors:
    try:
        return np.load(folder / f"{name}.npy", mmap_mode="r")
    except (OSError, ValueError, EOFError):
        raise UserError(
            f"{folder / name}.npy is missing or damaged. Run `score` again to restore it."
        ) from None


@dataclass(frozen=True)
class StoredScores:
    """A finished folder, read back."""

    folder: Path
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    """The lines of scores.jsonl, without those of rejected rows."""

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
        """Returns one field as an array of shape (rows,), with NaN where a row has no value."""
        try:
            return np.array([row.get(name) for row in self.rows], dtype=float)
        except (ValueError, TypeError):
            raise UserError(
                f"{self.folder / SCORES}: a value of {name} is not a number. Run `score` again to restore it."
            ) from None

    def has(self, name: str) -> bool:
        return any(row.get(name) is not None for row in self.rows)

    def has_metric(self, metric: str) -> bool:
        return metric in self.settings["metrics"]

    def array(self, name: str) -> tuple[Vectors, NDArray[np.intp]]:
        """Returns a stored array, and the index in it of each of `rows`."""
        array, indices = _mapped(self.folder, name), np.array([line["row"] for line in self.rows], np.intp)
        if indices.max(initial=-1) >= len(array):
            raise UserError(f"{self.folder / name}.npy is out of date. Run `score` again to restore it.")
        return array, indices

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
        counts = map(line.values.get, ("row", "prompt_tokens", "response_tokens"))
        if not all(isinstance(count, int) for count in counts):
            raise UserError(f"{line.where} is not a row's scores. Run `score` again to restore it.")
        yield line.values


def residuals(scores: ArrayLike, prompt_tokens: ArrayLike, response_tokens: ArrayLike) -> NDArray[np.float64]:
    """Returns log(score) less its least-squares fit to both log lengths and the square of the response's.

    All have shape (rows,). The result is NaN where a score is missing, and everywhere if rows are too few.
    """
    values, prompt, response = (
        np.asarray(each, dtype=float) for each in (scores, prompt_tokens, response_tokens)
    )
    known, result = values > 0, np.full(len(values), np.nan)
    lengths = np.log(response[known])
    terms = np.column_stack([np.ones_like(lengths), lengths, lengths**2, np.log(prompt[known])])
    if len(terms) >= _ROWS_PER_TERM * terms.shape[1]:
        logs = np.log(values[known])
        result[known] = logs - terms @ np.linalg.lstsq(terms, logs)[0]
    return result


def source_rows(settings: Mapping[str, Any], limit: int | None) -> Iterator[Conversation | Rejected]:
    """Reads the rows afresh at each call, so that none need be held in memory."""
    read = _problems if "pass_rate" in settings["metrics"] else Conversations
    return itertools.islice(read(settings["data"], "train", Reading.of(settings)), limit)


def _problems(source: str, split: Split, reading: Reading) -> Iterator[Conversation | Rejected]:
    """A problem stands as the conversation of its prompt and its gold answer, which may be empty."""
    reader = Problems(source, split, reading, need_answers=False)
    for number, row in enumerate(reader.layout.table.rows):
        try:
            problem = reader.read(row, number)
        except UnusableRow as reason:
            yield Rejected(number, row.where, str(reason))
        else:
            messages = [*as_messages(problem.prompt), {"role": "assistant", "content": problem.answer or ""}]
            yield Conversation(messages, problem.tools, number, row.where, row, problem.template_kwargs)


def fingerprint(row: Conversation | Rejected) -> str | None:
    return row.digest[:8].hex() if isinstance(row, Conversation) else None


class RowCheck:
    """Checks row by row that a source is what was scored, so that it may grow, move or change format."""

    def __init__(self, settings: Mapping[str, Any], advice: str) -> None:
        self._settings, self._advice, self._has_warned = settings, advice, False

    def require_same(self, row: Conversation | Rejected | None, scored: Mapping[str, Any]) -> None:
        if row is None:
            raise UserError(f"{self._settings['data']} has fewer rows than were scored. {self._advice}")
        if (row.row, fingerprint(row)) == (scored["row"], scored.get("digest")):
            return
        if row.row != scored["row"] or self._as_first_release[row.row] != scored.get("digest"):
            raise UserError(f"{row.where} is not the row that was scored in its place. {self._advice}")
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s and perhaps others were scored by posttrain 0.1.0, which altered them.", row.where
            )

    @cached_property
    def _as_first_release(self) -> list[str | None]:
        reading = replace(Reading.of(self._settings), as_first_release=True)
        return [fingerprint(row) for row in Conversations(self._settings["data"], "train", reading)]
