"""Building a row's prompt: one column as it is, or several through `--prompt-format`."""

import logging

from posttrain.core.errors import UserError
from posttrain.data.prompt_format import PromptFormat
from posttrain.data.rejected import UnusableRow
from posttrain.data.roles import PROMPT, Columns
from posttrain.data.values import Message, as_text, as_text_or_messages
from posttrain.tables import Row, fold, lookup

logger = logging.getLogger(__name__)

_ROLE_FIELDS = ("question", "prompt")
# A question is seldom complete without these, in a table that has them.
_COMPANIONS = ("input", "body", "context", "passage", "choices", "options", "system", "system_prompt")


class PromptReader:
    """`column` is the prompt role's column, or None if the format is built from others alone."""

    def __init__(self, columns: Columns, prompt_format: PromptFormat | None) -> None:
        self._format = prompt_format or PromptFormat("{prompt}")
        self._dropped_reply = False
        self.column: str | None
        if prompt_format is None:
            self.column = columns.require(PROMPT)
            self.fields = {"prompt": self.column}
            _warn_of_companions(columns, self.column)
            return

        role_column = columns.find(PROMPT)
        self.fields = {field: _column_for(field, role_column, columns) for field in prompt_format.fields}
        used = {fold(name) for name in self.fields.values()}
        self.column = role_column if role_column and fold(role_column) in used else None
        if self.column is None and PROMPT.name in columns.chosen:
            raise UserError(
                f"--column names {role_column!r} as the prompt, but --prompt-format does not use it. "
                f"Write {{{role_column}}} in the format, or leave out one of the flags."
            )

    def read(self, row: Row) -> str | list[Message]:
        if self.column is None:
            return self._fill(row, "")
        prompt = as_text_or_messages(lookup(row, self.column))
        if isinstance(prompt, str):
            return self._fill(row, prompt)

        asked = [index for index, message in enumerate(prompt) if message["role"] == "user"]
        if not asked:
            raise UnusableRow("the messages have no user turn" if prompt else "empty prompt")
        *history, question = prompt[: asked[-1] + 1]
        if question is not prompt[-1] and not self._dropped_reply:
            self._dropped_reply = True
            logger.warning(
                "%s: the turns after the last user message are left out of the prompt, here and in "
                "later rows, since they would give the answer away.",
                row.where,
            )
        return [*history, question | {"content": self._fill(row, question["content"])}]

    def _fill(self, row: Row, question: str) -> str:
        values = {
            field: question if self.column and fold(name) == fold(self.column) else as_text(lookup(row, name))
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


def _warn_of_companions(columns: Columns, column: str) -> None:
    if PROMPT.name in columns.chosen:
        return
    for name in _COMPANIONS:
        if name != column and columns.has_values(name):
            logger.warning(
                f"The prompt is the column {column!r} alone, without {name!r}. "
                f"To include it, add --prompt-format '{{{name}}}\\n{{{column}}}'."
            )
