"""Holds a data set of any size, whose rows are fetched in any order and tokenized when needed."""

import copy
import functools
import hashlib
import json
import logging
import pickle
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from posttrain.core import progress
from posttrain.core.errors import UserError, explaining_storage_errors, located
from posttrain.core.text import counted
from posttrain.data.conversations import Conversation
from posttrain.data.layout import Layout
from posttrain.data.messages import as_messages
from posttrain.data.problems import Problem
from posttrain.data.rejected import Notes, Rejected, UnusableRow, report
from posttrain.tables import Row

logger = logging.getLogger(__name__)

_BYTES_IN_MEMORY = 64 << 20
_LONGEST_ROWS_CHECKED = 500
_ROWS_BETWEEN_UPDATES = 1000

E_co = TypeVar("E_co", Problem, Conversation, covariant=True)
E = TypeVar("E", Problem, Conversation)
T = TypeVar("T")


class Reader(Protocol[E_co]):
    layout: Layout

    def read(self, row: Row, number: int) -> E_co: ...


@dataclass(frozen=True)
class HeldOutRow:
    row: int
    """The row's index among all the rows of its source, from 0."""
    where: str
    evaluated: bool
    """False for a row beyond --eval-limit, which is held out only because it shares another's prompt."""


class Dataset(Generic[E]):
    """Reads a source once, and keeps its rows in a temporary file. It needs no tokenizer, and no torch."""

    def __init__(
        self,
        reader: Reader[E],
        *,
        limit: int | None = None,
        limit_counts_rejected: bool = False,
        check_rows: int | None = None,
        digest_columns: bool = False,
    ) -> None:
        """Only the first `check_rows` rows are parsed now. Later ones count as usable until they are fetched.

        The `digest` covers what the model is shown, and with `digest_columns` every column, as a reward
        function is given them all.
        """
        self.reader: Reader[E] = reader
        self.source: str = reader.layout.table.source
        self.rejected: list[Rejected] = []
        self.checked: int = 0
        """How many of its rows are known to be usable. They come first."""
        # The file lives as long as this object does.
        self._file: SpooledTemporaryFile[bytes] = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._starts: array[int] = array("q")
        self._sizes: array[int] = array("q")
        self._held_out_prompts: frozenset[bytes] = frozenset()
        self._origins: dict[tuple[Any, ...], int] = {}
        digest = hashlib.sha256()
        with progress.task(f"Reading {self.source}") as task, explaining_storage_errors("keep the rows"):
            for number, row in enumerate(reader.layout.table.rows):
                is_checked = check_rows is None or number < check_rows or not self.checked
                try:
                    if is_checked:
                        digest.update(reader.read(row, number).digest)
                except UnusableRow as reason:
                    self.rejected.append(Rejected(number, row.where, str(reason)))
                else:
                    self._keep(row, number)
                    if is_checked:
                        self.checked += 1
                    if digest_columns or not is_checked:
                        digest.update(_CANONICAL.encode(row.values).encode())
                if (number + 1) % _ROWS_BETWEEN_UPDATES == 0:
                    task.advance(_ROWS_BETWEEN_UPDATES)
                if (number + 1 if limit_counts_rejected else len(self)) == limit:
                    break
            task.advance((number + 1) % _ROWS_BETWEEN_UPDATES)
        if not self.checked:
            report(self.source, 0, self.rejected)
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._starts)

    def row(self, index: int) -> tuple[Row, int]:
        """Returns a kept row, and its index among all the rows of the source."""
        self._file.seek(self._starts[index])
        values, where, origin, number = pickle.load(self._file)  # only what `_keep` wrote
        file, storage = list(self._origins)[origin]
        return Row(values, where, file, storage=storage), number

    def parse(self, row: Row, number: int) -> E:
        """Raises UnusableRow, also for a row that was unchecked at the split and has a held-out prompt."""
        if self._held_out_prompts and self._prompt_digest(row) in self._held_out_prompts:
            raise UnusableRow("its prompt is held out by --eval-split")
        return self.reader.read(row, number)

    def longest_unchecked(self) -> list[int]:
        sizes = np.asarray(self._sizes)[self.checked :]
        return sorted((np.argsort(sizes, kind="stable")[-_LONGEST_ROWS_CHECKED:] + self.checked).tolist())

    def _keep(self, row: Row, number: int) -> None:
        origin = self._origins.setdefault((row.file, row.storage), len(self._origins))
        self._starts.append(self._starts[-1] + self._sizes[-1] if self._starts else 0)
        self._sizes.append(self._file.write(pickle.dumps((row.values, row.where, origin, number))))

    # Holding out a share of the rows.

    def split(self, share: float, limit: int | None) -> tuple[Self, Self, list[HeldOutRow]]:
        """Returns the rows to train on, those to evaluate on, and a list of all that were held out.

        Rows are drawn at random until there are enough, each with the checked rows that share its prompt.
        Of the unchecked rows only the drawn ones are parsed, so `parse` looks out for the rest.
        """
        total = counted(len(self), "row")
        if not (wanted := min(round(share * len(self)), limit or len(self))):
            raise UserError(
                f"--eval-split {share:g} of the {total} of {self.source} is no row at all. "
                "Raise it, or use --eval-data."
            )
        checked_by_prompt: dict[bytes, list[int]] = defaultdict(list)
        for index in range(self.checked):
            checked_by_prompt[self._prompt_digest(self.row(index)[0])].append(index)

        held: dict[int, None] = {}  # It is a set that remembers the order of drawing.
        prompts: set[bytes] = set()
        for index in map(int, self._drawing_order()):
            if len(held) >= wanted:
                break
            row, number = self.row(index)
            try:
                self.reader.read(row, number)
            except UnusableRow:
                continue  # It stays with the training rows, and is reported when it is drawn there.
            prompt: bytes = self._prompt_digest(row)
            prompts.add(prompt)
            held |= dict.fromkeys([index, *checked_by_prompt.pop(prompt, ())])
        if len(held) == len(self):
            raise UserError(
                f"--eval-split {share:g} leaves none of the {total} of {self.source} to train on. Rows with "
                "the same prompt stay on one side. Lower it, or use --eval-data."
            )

        kept, evaluated = np.delete(np.arange(len(self)), list(held)), np.sort(list(held)[:limit])
        train, held_out = self._part(kept), self._part(evaluated)
        train.checked, train._held_out_prompts = int((kept < self.checked).sum()), frozenset(prompts)
        held_out.checked, held_out.rejected = len(held_out), []
        is_evaluated, listed = set(evaluated.tolist()), []
        for index in sorted(held):
            row, number = self.row(index)
            listed.append(HeldOutRow(number, row.where, index in is_evaluated))
        return train, held_out, listed

    def _drawing_order(self) -> NDArray[np.intp]:
        """It depends on no seed, so that runs with different seeds are measured on the same rows."""
        lots = np.random.default_rng(0).random(len(self) + len(self.rejected))
        return np.argsort(np.delete(lots, [each.row for each in self.rejected]), kind="stable")

    def _prompt_digest(self, row: Row) -> bytes:
        messages = as_messages(self.reader.layout.read(row).prompt)
        return hashlib.sha256(json.dumps(messages, sort_keys=True, default=str).encode()).digest()

    def _part(self, indices: NDArray[np.intp]) -> Self:
        """Returns a data set of these rows, which shares this one's file."""
        part = copy.copy(self)
        part._starts = array("q", np.asarray(self._starts)[indices].tobytes())
        part._sizes = array("q", np.asarray(self._sizes)[indices].tobytes())
        part.digest = hashlib.sha256(self.digest.encode() + indices.astype("<i8").tobytes()).hexdigest()
        return part


class Tokenized(Generic[T]):
    """A data set's rows as tokens. Indexing gives None for an unchecked row that proves unusable."""

    def __init__(
        self,
        dataset: Dataset[Any],
        encode: Callable[[Any], tuple[T, Iterable[str]]],
        *,
        columns_are_used: bool = False,
    ) -> None:
        """`encode` gives a row's tokens and notes on what it lost, or raises UnusableRow.

        A UserError from it refuses the whole data set at the start, but later only leaves its row out.
        The data set's checked rows are encoded now, and so are its longest others, to plan memory by.
        """
        self.dataset, self._encode, self._columns_are_used = dataset, encode, columns_are_used
        self.rejected, self._notes = list(dataset.rejected), Notes()
        self._left_out: set[int] = set()
        longest = dataset.longest_unchecked()
        with progress.task(f"Tokenizing {dataset.source}", total=dataset.checked + len(longest)) as task:
            encoded = []
            for index in (*range(dataset.checked), *longest):
                encoded.append(self._encoded(index, UnusableRow))
                task.advance()
        self.first: list[T] = [each for each in encoded[: dataset.checked] if each is not None]
        self.checked: list[T] = [each for each in encoded if each is not None]
        self.rejected.sort(key=lambda each: each.row)
        report(dataset.source, len(self.checked), self.rejected)
        self._notes.warn(dataset.source)
        if unchecked := len(dataset) - len(encoded):
            logger.info(f"{dataset.source}: the other {unchecked:,} rows are checked as they are drawn.")

    def __len__(self) -> int:
        return len(self.first) + len(self.dataset) - self.dataset.checked

    def __getitem__(self, index: int) -> T | None:
        if index < len(self.first):
            return self.first[index]
        known = len(self.rejected)
        encoded = self._encoded(index - len(self.first) + self.dataset.checked, UnusableRow, UserError)
        for rejection in self.rejected[known:]:
            kind = rejection.reason.partition(": ")[0]
            if not any(each.reason.startswith(kind) for each in self.rejected[:known]):
                logger.warning("Left out %s, and any more like it: %s.", rejection.where, rejection.reason)
        self._notes.warn(self.dataset.source)
        return encoded

    def _encoded(self, index: int, *leaves_out: type[Exception]) -> T | None:
        if index in self._left_out:
            return None
        row, number = self.dataset.row(index)
        try:
            example = self.dataset.parse(row, number)
            with located(row.where):
                encoded, notes = self._encode(example)
        except leaves_out as reason:
            self._left_out.add(index)
            self.rejected.append(Rejected(number, row.where, str(reason).removeprefix(f"{row.where}: ")))
            return None
        self._notes.add(row.where, notes, () if self._columns_are_used else example.unused_columns)
        return encoded


def _hashed(value: Any) -> str:
    """Spells bytes, decoded images, dates and whatever else JSON cannot hold, for the digest."""
    contents = value.tobytes() if hasattr(value, "tobytes") else value
    return hashlib.sha256(contents).hexdigest() if isinstance(contents, bytes) else str(contents)


_CANONICAL = json.JSONEncoder(sort_keys=True, default=_hashed)


@functools.lru_cache(maxsize=2)
def epoch_order(rows: int, seed: int, epoch: int, shuffle: bool) -> Sequence[int]:
    """Returns the order of one pass over the rows. It needs no state, so a resumed run has the same one."""
    if not shuffle:
        return range(rows)
    return array("q", np.random.default_rng([seed, epoch]).permutation(rows).tobytes())
