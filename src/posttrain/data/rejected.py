"""Rows that cannot be used, and the one line that sums them up."""

from collections.abc import Iterable
from dataclasses import dataclass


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
        for reason, (first, *rest) in places.items()
    )
