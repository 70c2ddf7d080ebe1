"""Rows that cannot be used, and the one line that sums them up."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from posttrain.core.errors import UserError

logger = logging.getLogger(__name__)

_REASONS_SHOWN = 5


class UnusableRow(Exception):
    """One row cannot be used, though the rest may be. The message is the reason."""


@dataclass(frozen=True)
class Rejected:
    row: int
    """Its place among all the source's rows, from 0."""
    where: str
    reason: str


def summarise(rejected: Iterable[Rejected]) -> str:
    """Such as "empty answer (a.csv line 3 and 2 more); empty prompt (a.csv line 9)"."""
    places: dict[str, list[str]] = {}
    for rejection in rejected:
        places.setdefault(rejection.reason, []).append(rejection.where)
    return "; ".join(
        f"{reason} ({first} and {len(rest):,} more)" if rest else f"{reason} ({first})"
        for reason, (first, *rest) in islice(places.items(), _REASONS_SHOWN)
    ) + (f"; and {len(places) - _REASONS_SHOWN:,} other reasons" if len(places) > _REASONS_SHOWN else "")


def report(source: str, usable: int, rejected: Sequence[Rejected]) -> None:
    """Warn of the rows left out, or refuse a source that has no others."""
    if not usable:
        raise UserError(
            f"{source} has no usable rows: {summarise(rejected)}. "
            "Fix them, or choose other columns with --column prompt=NAME and --column answer=NAME."
        )
    if rejected:
        logger.warning(
            f"Left out {len(rejected):,} of {usable + len(rejected):,} rows: {summarise(rejected)}."
        )
