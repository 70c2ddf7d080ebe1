"""Warns when what is meant to be held out is trained on."""

import logging
from collections.abc import Iterable, Sequence

logger = logging.getLogger(__name__)


def warn_of_overlap(train: Iterable[Sequence[int]], held_out: Iterable[Sequence[int]], what: str) -> None:
    """Rows are given as their token ids."""
    trained = {hash(tuple(ids)) for ids in train}
    seen = [hash(tuple(ids)) in trained for ids in held_out]
    if any(seen):
        logger.warning(
            "%d of %d %s in --eval-data are also in --data, so they are not held out.",
            sum(seen),
            len(seen),
            what,
        )
