"""A check that takes a whole column of gold answers to make."""

import logging
import re
from collections.abc import Iterable

logger = logging.getLogger(__name__)

_DECIMAL_POINT = re.compile(r"-?\d*\.(\d{1,2}|\d{4,})")
_DECIMAL_COMMA = re.compile(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+|\d{1,3}([.\s]\d{3})+,\d+)")


def warn_of_decimal_commas(answers: Iterable[tuple[str | None, str]]) -> None:
    """Takes (answer, where) pairs. 2,5 may be a number or a list, so it is never rewritten."""
    suspect = None
    for answer, where in answers:
        if answer and _DECIMAL_POINT.fullmatch(answer):
            return
        if answer and not suspect and _DECIMAL_COMMA.fullmatch(answer):
            suspect = (where, answer)
    if suspect:
        logger.warning(
            "%s: the answer %r seems to have a decimal comma, but is kept as written and will not match "
            "a number. Save the file with decimal points.",
            *suspect,
        )
