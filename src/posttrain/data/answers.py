"""A check that takes a whole column of gold answers to make."""

import logging
import re
from collections.abc import Iterable

logger = logging.getLogger(__name__)

_DECIMAL_POINT = re.compile(r"-?\d*\.(\d{1,2}|\d{4,})")
_DECIMAL_COMMA = re.compile(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+|\d{1,3}([.\s]\d{3})+,\d+)")


class DecimalCommas:
    """2,5 may be a number or a list, so it is never rewritten."""

    def __init__(self) -> None:
        self._has_points = False
        self._suspect: tuple[str, str] | None = None

    def note(self, answer: str | None, where: str) -> None:
        if answer and _DECIMAL_POINT.fullmatch(answer):
            self._has_points = True
        elif answer and not self._suspect and _DECIMAL_COMMA.fullmatch(answer):
            self._suspect = (where, answer)

    def warn(self) -> None:
        if self._suspect and not self._has_points:
            logger.warning(
                "%s: the answer %r seems to have a decimal comma, but is kept as written and will not match "
                "a number. Save the file with decimal points.",
                *self._suspect,
            )


def warn_of_decimal_commas(answers: Iterable[tuple[str | None, str]]) -> None:
    """Takes (answer, where) pairs."""
    commas = DecimalCommas()
    for answer, where in answers:
        commas.note(answer, where)
    commas.warn()
