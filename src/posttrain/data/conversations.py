"""Streams the rows of a source as whole conversations, to score and to fine-tune on."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from posttrain.data.columns import FAILED_CELL, REPLY, as_answer, as_text
from posttrain.data.layout import RATED_BAD, Layout, ParsedRow, Reading
from posttrain.data.messages import Message, as_messages, as_text_or_messages, is_chat, text_of
from posttrain.data.rejected import Rejected, UnusableRow
from posttrain.tables import Row, Split

_DIGEST_VERSION = b"posttrain conversations 1\n"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any]
    row: int
    """The row's index among all the rows of its source, from 0."""
    where: str
    source: Row | None = field(default=None, compare=False, repr=False)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    from_text: bool = False
    """Whether its prompt was given as text rather than as messages. Such text may be templated already."""
    unused_columns: tuple[str, ...] = field(default=(), compare=False)

    @property
    def instruction(self) -> str:
        """All that the user said."""
        return "\n".join(text_of(message) for message in self.messages if message["role"] == "user")

    @property
    def response(self) -> str:
        return "\n".join(text_of(message) for message in self.messages if message["role"] == "assistant")

    @property
    def digest(self) -> bytes:
        options = [self.template_kwargs] if self.template_kwargs else []
        parts = [self.messages, self.tools, *options]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).digest()


class Conversations:
    """Iterates once over a source, and gives a `Conversation` or a `Rejected` for each row."""

    def __init__(
        self,
        source: str,
        split: Split = "train",
        reading: Reading | None = None,
        *,
        need_replies: bool = True,
        or_graded: bool = False,
        rows: Iterable[Row] | None = None,
    ) -> None:
        """Without `need_replies`, a table of prompts alone is read. `Layout` explains the rest."""
        self.layout = Layout(source, split, reading or Reading(), REPLY, or_graded=or_graded, rows=rows)
        self.has_replies = bool(self.layout.reply_column) or self.layout.is_chat
        if need_replies and not self.has_replies:
            self.layout.table.require(REPLY)
        self._digest = hashlib.sha256(_DIGEST_VERSION)

    @property
    def digest(self) -> str:
        """A hash of the conversations read so far. It does not depend on the file format."""
        return self._digest.hexdigest()

    def __iter__(self) -> Iterator[Conversation | Rejected]:
        for number, row in enumerate(self.layout.table.rows):
            try:
                conversation = self.read(row, number)
            except UnusableRow as reason:
                yield Rejected(number, row.where, str(reason))
                continue
            self._digest.update(conversation.digest)
            yield conversation

    def read(self, row: Row, number: int) -> Conversation:
        parsed = self.layout.read(row)
        if parsed.rated_bad:
            raise UnusableRow(RATED_BAD)
        messages = self._answered(as_messages(parsed.prompt) + self._replies(row, parsed))
        return Conversation(
            *(messages, parsed.tools, number, row.where, row),
            template_kwargs=parsed.template_kwargs,
            from_text=isinstance(parsed.prompt, str),
            unused_columns=parsed.unused_columns,
        )

    def _replies(self, row: Row, parsed: ParsedRow) -> list[Message]:
        if parsed.later or not self.layout.reply_column:
            return parsed.later
        if not isinstance(reply := self._written_reply(row, parsed.reply), str):
            asked = as_messages(parsed.prompt)
            for start in range(len(asked)):  # `chosen` often repeats the prompt, or its last turns
                if reply[: len(asked) - start] == asked[start:]:
                    return reply[len(asked) - start :]
            return reply
        is_gold = self.layout.reply_column not in REPLY.usual
        if parsed.choices and is_gold and reply.strip() and "\n" not in reply.strip():
            reply = self.layout.choices.letter_of(as_answer(parsed.reply), parsed.choices)
        return [{"role": "assistant", "content": reply}]

    def _written_reply(self, row: Row, value: Any) -> str | list[Message]:
        """Reads the reply's cell as text to train on, or as the messages that it holds."""
        if row.storage == "cells" and isinstance(value, str) and FAILED_CELL.fullmatch(value):
            raise UnusableRow(f"the response is the placeholder {value}")
        is_one_text = isinstance(value, list) and len(value) == 1 and isinstance(value[0], str)
        if isinstance(value, dict | list) and value and not is_chat(value) and not is_one_text:
            return as_text(value)
        return as_text_or_messages(value, flattened=row.storage == "cells" or self.layout.as_first_release)

    def _answered(self, messages: list[Message]) -> list[Message]:
        replies = [each for each in messages if each["role"] == "assistant"]
        if not all(text_of(each).strip() or each.get("tool_calls") for each in replies):
            raise UnusableRow("empty response")
        if self.has_replies and not replies:
            roles_seen = ", ".join(dict.fromkeys(each["role"][:20] for each in messages))
            raise UnusableRow(f"the messages have no assistant turn, only {roles_seen[:80]}")
        return messages
