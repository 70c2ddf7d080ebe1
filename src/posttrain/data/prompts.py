"""Builds a row's prompt from its columns, with `--prompt-format` and multiple-choice options applied."""

import logging
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile

from posttrain.core.errors import UserError
from posttrain.data.columns import (
    CHOICES,
    INPUT,
    MESSAGES,
    PROMPT,
    Columns,
    as_answer,
    as_list,
    as_text,
    tidied,
)
from posttrain.data.messages import Message, as_text_or_messages, parts_of
from posttrain.data.rejected import UnusableRow
from posttrain.tables import MISSING, Row, fold, lookup

logger = logging.getLogger(__name__)


_ROLE_FIELDS = ("question", "prompt")
# A question is seldom complete without these, in a table that has them.
_COMPANIONS = ("instruction", "input", "body", "context", "passage")
_LETTERS = string.ascii_uppercase
_NUMBER = re.compile("[0-9]{1,9}")
_TYPED_NEWLINE = re.compile(r"\\n(?!(?:e|eq|eg|u|abla|otin|mid|leq|geq|ewline)(?![A-Za-z]))")
_BRACES = re.compile(
    r"""
      \{\{ (?P<escaped> [^{}]* ) \}\}
    | (?: \\[A-Za-z]+ | [_^] ) (?: \{ [^{}]* \} )+     # arguments, as in \frac{a}{b} and x^{n}
    | (?<!\\) \{ (?P<field> [^\W\d] [\w .-]* ) \}
    """,
    re.VERBOSE,
)


class PromptFormat:
    """A template in which `{column}` is filled in. Everything else, LaTeX included, is text."""

    def __init__(self, template: str) -> None:
        self._template = _TYPED_NEWLINE.sub("\n", template)
        names = (match["field"] for match in _BRACES.finditer(self._template))
        self.fields = tuple(dict.fromkeys(filter(None, names)))
        if not self.fields:
            raise UserError(
                f"--prompt-format {template!r} names no column, so every prompt would be the same. "
                "Put one in single braces, as in 'Question: {question}\\nAnswer:'."
            )

    def fill(self, values: Mapping[str, str]) -> str:
        """Only the template is searched for fields, so braces in the values stay as they are."""

        def replacement(match: re.Match[str]) -> str:
            if match["field"]:
                return values[match["field"]]
            return match[0] if match["escaped"] is None else match[0][1:-1]

        return _BRACES.sub(replacement, self._template)


class PromptReader:
    """`column` is the prompt role's column, or None if the format is built from others alone."""

    def __init__(self, columns: Columns, prompt_format: PromptFormat | None, chat_column: str | None) -> None:
        self._format = prompt_format or PromptFormat("{prompt}")
        self.column: str | None
        self.input_column = None
        self._chat_names = {fold(name) for name in (*MESSAGES.usual, chat_column) if name}
        if prompt_format is None:
            self.column = chat_column or columns.require(PROMPT)
            self.fields = {"prompt": self.column}
            if fold(self.column) == "instruction" or INPUT.name in columns.chosen:
                self.input_column = columns.find(INPUT)
            if not chat_column:
                _warn_of_companions(columns, self.column, self.input_column)
            return

        role_column = chat_column or columns.find(PROMPT)
        self.fields = {field: _column_for(field, role_column, columns) for field in prompt_format.fields}
        used = {fold(name) for name in self.fields.values()}
        self.column = role_column if role_column and fold(role_column) in used else None
        if self.column is None and PROMPT.name in columns.chosen:
            raise UserError(
                f"--column names {role_column!r} as the prompt, but --prompt-format does not use it. "
                f"Write {{{role_column}}} in the format, or leave out one of the flags."
            )

    def read(self, row: Row, choices: tuple[str, ...]) -> tuple[str | list[Message], list[Message]]:
        """Returns the prompt, which ends with the last user turn, and the turns that follow it."""
        if self.column and lookup(row, self.column) is MISSING:
            raise UnusableRow(f"empty prompt: the row has no {self.column!r}")
        prompt = self.cell(row)
        if isinstance(prompt, str):
            more = as_text(lookup(row, self.input_column)) if self.input_column else ""
            return self._fill(row, f"{prompt}\n{more}" if prompt and more else prompt or more, choices), []

        asked = [index for index, message in enumerate(prompt) if message["role"] == "user"]
        if not asked:
            raise UnusableRow("the messages have no user turn" if prompt else "empty prompt")
        *history, question = prompt[: asked[-1] + 1]
        parts = parts_of(question)
        if texts := [at for at, part in enumerate(parts) if "text" in part]:
            parts[texts[-1]] = {"type": "text", "text": self._fill(row, parts[texts[-1]]["text"], choices)}
        content = parts[0]["text"] if isinstance(question["content"], str) else parts
        return [*history, question | {"content": content}], prompt[asked[-1] + 1 :]

    def cell(self, row: Row) -> str | list[Message]:
        """A column that is named for chats holds one even when it was saved as a string."""
        if not self.column:
            return ""
        flattened = row.storage == "cells" or fold(self.column) in self._chat_names
        return as_text_or_messages(lookup(row, self.column), flattened=flattened)

    def _fill(self, row: Row, question: str, choices: tuple[str, ...]) -> str:
        values = {
            field: _with_choices(question, choices)
            if self.column and fold(name) == fold(self.column)
            else as_text(lookup(row, name))
            for field, name in self.fields.items()
        }
        if not (question if self.column else "".join(values.values())).strip():
            raise UnusableRow("empty prompt")
        return self._format.fill(values)


def _column_for(field: str, role_column: str | None, columns: Columns) -> str:
    if columns.has(field):
        return field
    if fold(field) in _ROLE_FIELDS:
        return role_column or columns.require(PROMPT)
    raise columns.missing(field, f"Change --prompt-format; for braces as text, write {{{{{field}}}}}.")


def _warn_of_companions(columns: Columns, column: str, input_column: str | None) -> None:
    if PROMPT.name in columns.chosen:
        return
    for name in _COMPANIONS:
        if name not in (column, input_column) and columns.has_values(name):
            logger.warning(
                f"The prompt is the column {column!r} alone, without {name!r}. "
                f"To include it, add --prompt-format '{{{name}}}\\n{{{column}}}'."
            )


class ChoiceReader:
    """Reads a row's multiple-choice options, and turns its gold answer into an option's letter."""

    def __init__(self, table: Columns, answer_column: str | None) -> None:
        self._column = table.find(CHOICES)
        lettered = list(takewhile(table.has, _LETTERS))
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
        if len(options) > len(_LETTERS):
            raise UnusableRow(f"more than {len(_LETTERS)} choices")
        lettered = [
            re.fullmatch(rf"\(?{at}[.):] *(.+)", text) for at, text in zip(_LETTERS, options, strict=False)
        ]
        if all(lettered):
            options = [match[1] for match in lettered if match]
        return tuple(options) if len(options) > 1 else ()

    def letter_of(self, answer: str, choices: tuple[str, ...]) -> str:
        """`answer` is a letter, an option's text, or its number."""
        if (bare := answer.strip("().")) in list(_LETTERS[: len(choices)]):
            return bare
        if (at := _position(answer, choices, self._first if _NUMBER.fullmatch(answer) else None)) is None:
            raise UnusableRow("the answer is none of the choices")
        return _LETTERS[at]

    def _numbering(self, table: Columns, column: str) -> int | None:
        """Tells whether numeric answers count the options from 0 or from 1, or are their texts (None).

        One reading serves the whole table: the one that fits most of its first rows.
        """
        numbered = []
        for row in table.sample:
            with suppress(UnusableRow):
                choices = self.read(row)
                if choices and _NUMBER.fullmatch(answer := as_answer(lookup(row, column))):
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


def _with_choices(question: str, choices: tuple[str, ...]) -> str:
    if not choices:
        return question
    lines = [f"{letter}. {choice}" for letter, choice in zip(_LETTERS, choices, strict=False)]
    return "\n".join([question, *lines, "Answer with the letter."])


def _position(number: str, choices: tuple[str, ...], first: int | None) -> int | None:
    """The index of the option with this number, counting from `first`, or with this text if that is None."""
    if first is None:
        texts = [tidied(choice) for choice in choices]
        return texts.index(number) if number in texts else None
    return at if 0 <= (at := int(number) - first) < len(choices) else None
