"""Whole conversations, to score and to fine-tune on. They stream, so a source may be of any size."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from posttrain.data import columns
from posttrain.data.columns import as_answer
from posttrain.data.layout import RATED_BAD, Exchange, Layout, Reading
from posttrain.data.messages import Message, as_messages, text_of
from posttrain.data.rejected import Rejected, UnusableRow
from posttrain.tables import Row, Split

_DIGEST_VERSION = b"posttrain conversations 1\n"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any]
    row: int
    """Its place among all the source's rows, from 0."""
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
        parts = [self.messages, self.tools, *filter(None, [self.template_kwargs])]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).digest()


class Conversations:
    """One pass over a source. Each row is a conversation, or the reason that it is none."""

    def __init__(
        self,
        source: str,
        split: Split = "train",
        reading: Reading | None = None,
        *,
        need_replies: bool = True,
        or_graded: bool = False,
    ) -> None:
        """Without `need_replies`, a table that holds only prompts is read as it is.

        `or_graded` also takes a file for `grade`, as `Layout` does.
        """
        self.layout = Layout(source, split, reading or Reading(), columns.REPLY, or_graded=or_graded)
        self.has_replies = bool(self.layout.reply_column) or self.layout.is_chat
        if need_replies and not self.has_replies:
            self.layout.table.require(columns.REPLY)
        self._digest = hashlib.sha256(_DIGEST_VERSION)

    @property
    def digest(self) -> str:
        """Of the conversations so far, as read: two spellings of one data set share it."""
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
        exchange = self.layout.read(row)
        if exchange.rated_bad:
            raise UnusableRow(RATED_BAD)
        messages = self._answered(as_messages(exchange.prompt) + self._replies(row, exchange))
        return Conversation(
            *(messages, exchange.tools, number, row.where, row),
            template_kwargs=exchange.template_kwargs,
            from_text=isinstance(exchange.prompt, str),
            unused_columns=exchange.unused_columns,
        )

    def _replies(self, row: Row, exchange: Exchange) -> list[Message]:
        if exchange.later or not self.layout.reply_column:
            return exchange.later
        if not isinstance(reply := self.layout.written_reply(row, exchange), str):
            asked = as_messages(exchange.prompt)
            for start in range(len(asked)):  # `chosen` often repeats the prompt, or its last turns
                if reply[: len(asked) - start] == asked[start:]:
                    return reply[len(asked) - start :]
            return reply
        is_gold = self.layout.reply_column not in columns.REPLY.usual
        if exchange.choices and is_gold and reply.strip() and "\n" not in reply.strip():
            reply = self.layout.choices.letter_of(as_answer(exchange.reply), exchange.choices)
        return [{"role": "assistant", "content": reply}]

    def _answered(self, messages: list[Message]) -> list[Message]:
        replies = [each for each in messages if each["role"] == "assistant"]
        if not all(text_of(each).strip() or each.get("tool_calls") for each in replies):
            raise UnusableRow("empty response")
        if self.has_replies and not replies:
            roles_seen = ", ".join(dict.fromkeys(each["role"][:20] for each in messages))
            raise UnusableRow(f"the messages have no assistant turn, only {roles_seen[:80]}")
        return messages
