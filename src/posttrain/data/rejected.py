"""Reports the rows, and the parts of rows, that cannot be used."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from posttrain.core.errors import UserError
from posttrain.core.text import counted, some_of

logger = logging.getLogger(__name__)

_REASONS_SHOWN = 5
_REMEDIES = {
    "an image cannot be read": "If the images are elsewhere, name their folder with --image-folder.",
    "not a vision-language model": "Name one, or in `sft` add --vision-tower.",
    "--max-prompt-tokens": "Raise --max-prompt-tokens.",
    "": "Fix them, or choose other columns with --column prompt=NAME and --column answer=NAME.",
}


class UnusableRow(Exception):
    """One row cannot be used, though the rest may be. The message is the reason; a colon starts a detail."""


@dataclass(frozen=True)
class Rejected:
    row: int
    """The row's index among all the rows of its source, from 0."""
    where: str
    reason: str


def summarise(rejected: Iterable[Rejected]) -> str:
    """Groups rows by reason, as in "empty answer (a.csv line 3 and 2 more); empty prompt (...)"."""
    kinds: dict[str, list[Rejected]] = {}
    for rejection in rejected:
        kinds.setdefault(rejection.reason.partition(": ")[0], []).append(rejection)
    reasons = [
        f"{alike[0].reason} ({some_of([each.where for each in alike], ', ', most=1)})"
        for alike in islice(kinds.values(), _REASONS_SHOWN)
    ]
    if len(kinds) > _REASONS_SHOWN:
        reasons.append(f"and {len(kinds) - _REASONS_SHOWN:,} other reasons")
    return "; ".join(reasons)


def report(source: str, usable: int, rejected: Sequence[Rejected]) -> None:
    """Warn of the rows left out, or refuse a source that has no others."""
    if not usable:
        reasons = summarise(rejected)
        remedy = next(remedy for sign, remedy in _REMEDIES.items() if sign in reasons)
        raise UserError(f"{source} has no usable rows: {reasons}. {remedy}")
    if rejected:
        logger.warning(
            f"Left out {len(rejected):,} of {usable + len(rejected):,} rows: {summarise(rejected)}."
        )


class Notes:
    """Counts the rows that were used, but not whole or not in the usual way, to warn once of each kind."""

    def __init__(self) -> None:
        self._rows = 0
        self._counts, self._columns = Counter[str](), Counter[str]()
        self._first_places: dict[str, str] = {}
        self._told: set[str] = set()

    def add(self, where: str, notes: Iterable[str], unused_columns: Iterable[str] = ()) -> None:
        """Each note completes the sentence "In 3 of 10 rows, ..."."""
        self._rows += 1
        self._columns.update(unused_columns)
        for note in dict.fromkeys(notes):
            self._counts[note] += 1
            self._first_places.setdefault(note, where)

    def warn(self, source: str) -> None:
        """Give the warnings that have not been given yet."""
        for note, count in self._counts.items():
            if note not in self._told:
                self._told.add(note)
                first = self._first_places[note]
                logger.warning(f"In {count:,} of {counted(self._rows, 'row')} (first: {first}), {note}.")
        if new := [name for name in self._columns if name not in self._told]:
            self._told.update(new)
            names = [f"{name[:60]!r} ({counted(self._columns[name], 'row')})" for name in new]
            logger.warning(f"{source}: the model is not shown these columns: {some_of(names, ', ', 20)}.")
