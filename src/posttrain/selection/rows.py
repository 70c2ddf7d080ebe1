"""The rows to score, read afresh for each pass, so that none need be held."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from posttrain.core.errors import UserError
from posttrain.data import Conversation, Conversations, Reading, Rejected

logger = logging.getLogger(__name__)


def read(settings: Mapping[str, Any], limit: int | None) -> Iterator[Conversation | Rejected]:
    return itertools.islice(Conversations(settings["data"], "train", Reading.of(settings)), limit)


def fingerprint(row: Conversation | Rejected) -> str | None:
    return row.digest[:8].hex() if isinstance(row, Conversation) else None


class RowCheck:
    """Each row has its own fingerprint, so a source may grow, move or change its format."""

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
