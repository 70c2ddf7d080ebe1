"""Building a row's prompt: one column as it is, Alpaca's two, or several through `--prompt-format`."""

import logging

from posttrain.core.errors import UserError
from posttrain.data.choices import with_choices
from posttrain.data.messages import Message, as_text_or_messages, parts_of
from posttrain.data.prompt_format import PromptFormat
from posttrain.data.rejected import UnusableRow
from posttrain.data.roles import INPUT, MESSAGES, PROMPT, Columns
from posttrain.data.values import as_text
from posttrain.tables import MISSING, Row, fold, lookup

logger = logging.getLogger(__name__)

_ROLE_FIELDS = ("question", "prompt")
# A question is seldom complete without these, in a table that has them.
_COMPANIONS = ("instruction", "input", "body", "context", "passage")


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
        """The prompt, which ends with the last user turn, and the turns that follow it."""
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
            field: with_choices(question, choices)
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
