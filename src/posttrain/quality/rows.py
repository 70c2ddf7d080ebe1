"""The rows to score, read afresh for each pass, so that none need be held."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from posttrain.core.errors import UserError
from posttrain.data import Conversation, Conversations, Reading, Rejected


def read(settings: Mapping[str, Any], limit: int | None) -> Iterator[Conversation | Rejected]:
    return itertools.islice(Conversations(settings["data"], "train", Reading.of(settings)), limit)


def fingerprint(row: Conversation | Rejected) -> str | None:
    return row.digest[:8].hex() if isinstance(row, Conversation) else None


def require_same(
    row: Conversation | Rejected | None, scored: Mapping[str, Any], source: str, advice: str
) -> None:
    """Each row has its own fingerprint, so a source may grow, move or change its format."""
    if row is None:
        raise UserError(f"{source} has fewer rows than were scored. {advice}")
    if fingerprint(row) != scored.get("digest") or row.row != scored["row"]:
        raise UserError(f"{row.where} is not the row that was scored in its place. {advice}")
