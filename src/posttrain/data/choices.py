"""Multiple choice: the options are lettered in the prompt, and the gold answer becomes its letter."""

import logging
import re
import string
from contextlib import suppress
from itertools import takewhile

from posttrain.data.rejected import UnusableRow
from posttrain.data.roles import CHOICES, Columns
from posttrain.data.values import as_answer, as_list, as_text, tidied
from posttrain.tables import Row, lookup

logger = logging.getLogger(__name__)

LETTERS = string.ascii_uppercase
_NUMBER = re.compile("[0-9]{1,9}")


class ChoiceReader:
    def __init__(self, table: Columns, answer_column: str | None) -> None:
        self._column = table.find(CHOICES)
        lettered = list(takewhile(table.has, LETTERS))
        self._lettered = lettered if len(lettered) > 2 else []  # `a` and `b` alone are more often operands
        self.columns = [self._column] if self._column else self._lettered
        self._first = self._numbering(table, answer_column) if answer_column else None

    def read(self, row: Row) -> tuple[str, ...]:
        if self._column:
            value = lookup(row, self._column)
            if isinstance(value, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
                value = value.get("text") or list(value.values())
            options = [as_text(each) for each in as_list(value)]
        else:
            cells = (as_text(lookup(row, letter)) for letter in self._lettered)
            options = list(takewhile(str.strip, cells))
        if len(options) > len(LETTERS):
            raise UnusableRow(f"more than {len(LETTERS)} choices")
        lettered = [
            re.fullmatch(rf"\(?{at}[.):] *(.+)", text) for at, text in zip(LETTERS, options, strict=False)
        ]
        if all(lettered):
            options = [match[1] for match in lettered if match]
        return tuple(options) if len(options) > 1 else ()

    def letter_of(self, answer: str, choices: tuple[str, ...]) -> str:
        """`answer` is a letter, an option's text, or its number."""
        if (bare := answer.strip("().")) in list(LETTERS[: len(choices)]):
            return bare
        if (at := _position(answer, choices, self._first if _NUMBER.fullmatch(answer) else None)) is None:
            raise UnusableRow("the answer is none of the choices")
        return LETTERS[at]

    def _numbering(self, table: Columns, column: str) -> int | None:
        """What the first option's number is; None if numbers are options' texts.

        One reading serves the whole table: the one that fits most of its first rows.
        """
        numbered = []
        for row in table.sample:
            with suppress(UnusableRow):
                if (choices := self.read(row)) and _NUMBER.fullmatch(
                    answer := as_answer(lookup(row, column))
                ):
                    numbered.append((answer, choices))
        readings = {first: [_position(*each, first) for each in numbered] for first in (None, 0, 1)}
        misses = {first: positions.count(None) for first, positions in readings.items()}
        best = min(misses, key=misses.__getitem__)
        if best == 1:
            logger.warning("%s: the answers are read as the options' numbers, counted from 1.", table.source)
        elif best is None and misses[0] == misses[None] and readings[0] != readings[None]:
            logger.warning(
                "%s: the answers are read as the options' texts, though they could be their numbers from 0. "
                "If they are, write them as letters.",
                table.source,
            )
        return best


def with_choices(question: str, choices: tuple[str, ...]) -> str:
    if not choices:
        return question
    lines = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)]
    return "\n".join([question, *lines, "Answer with the letter."])


def _position(number: str, choices: tuple[str, ...], first: int | None) -> int | None:
    """Of the option that a number stands for, counting from `first`; with None, that it is the text of."""
    if first is None:
        texts = [tidied(choice) for choice in choices]
        return texts.index(number) if number in texts else None
    return at if 0 <= (at := int(number) - first) < len(choices) else None
