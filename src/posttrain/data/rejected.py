"""Rows that cannot be used, and the one line that sums them up."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from posttrain.core.errors import UserError
from posttrain.core.words import some_of

logger = logging.getLogger(__name__)

_REASONS_SHOWN = 5
_REMEDIES = {
    "an image cannot be read": "If the images are elsewhere, name their folder with --image-folder.",
    "not a vision-language model": "Name one, or in `sft` add --vision-tower.",
    "": "Fix them, or choose other columns with --column prompt=NAME and --column answer=NAME.",
}


class UnusableRow(Exception):
    """One row cannot be used, though the rest may be. The message is the reason; a colon starts a detail."""


@dataclass(frozen=True)
class Rejected:
    row: int
    """Its place among all the source's rows, from 0."""
    where: str
    reason: str


def summarise(rejected: Iterable[Rejected]) -> str:
    """Such as "empty answer (a.csv line 3 and 2 more); empty prompt (a.csv line 9)"."""
    kinds: dict[str, list[Rejected]] = {}
    for rejection in rejected:
        kinds.setdefault(rejection.reason.partition(": ")[0], []).append(rejection)
    return "; ".join(
        f"{alike[0].reason} ({some_of([each.where for each in alike], ', ', most=1)})"
        for alike in islice(kinds.values(), _REASONS_SHOWN)
    ) + (f"; and {len(kinds) - _REASONS_SHOWN:,} other reasons" if len(kinds) > _REASONS_SHOWN else "")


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
