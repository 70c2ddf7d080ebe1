"""Multiple choice: the options are lettered in the prompt, and the gold answer becomes its letter."""

import re
import string
from itertools import takewhile

from posttrain.data.rejected import UnusableRow
from posttrain.data.roles import CHOICES, Columns
from posttrain.data.values import as_list, as_text
from posttrain.tables import Row, lookup

LETTERS = string.ascii_uppercase


class ChoiceReader:
    def __init__(self, table: Columns) -> None:
        self._column = table.find(CHOICES)
        lettered = list(takewhile(table.has, LETTERS))
        self._lettered = lettered if len(lettered) > 2 else []  # `a` and `b` alone are more often operands

    def read(self, row: Row) -> tuple[str, ...]:
        if self._column:
            value = lookup(row, self._column)
            if isinstance(value, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
                value = value.get("text") or list(value.values())
            options = [as_text(each) for each in as_list(value)]
        else:
            options = list(takewhile(bool, (as_text(lookup(row, letter)) for letter in self._lettered)))
        if len(options) > len(LETTERS):
            raise UnusableRow(f"more than {len(LETTERS)} choices")
        lettered = [
            re.fullmatch(rf"\(?{at}[.):] *(.+)", text) for at, text in zip(LETTERS, options, strict=False)
        ]
        if all(lettered):
            options = [match[1] for match in lettered if match]
        return tuple(options) if len(options) > 1 else ()


def with_choices(question: str, choices: tuple[str, ...]) -> str:
    if not choices:
        return question
    lines = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)]
    return "\n".join([question, *lines, "Answer with the letter."])


def letter_of(answer: str, choices: tuple[str, ...], is_index: bool) -> str:
    """`answer` is a letter, an option's text, or a number from 0. Stored as an integer, it is the last."""
    letters = list(LETTERS[: len(choices)])
    if not is_index and (bare := answer.strip("().")) in letters:
        return bare
    if not is_index and answer in choices:
        return letters[choices.index(answer)]
    if answer.isascii() and answer.isdigit() and int(answer[:9]) < len(choices):
        return letters[int(answer)]
    if answer in choices:
        return letters[choices.index(answer)]
    raise UnusableRow("the answer is none of the choices")
