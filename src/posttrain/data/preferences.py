"""Reads preference pairs, in TRL's and LLaMA-Factory's layouts: a prompt, and a better and a worse reply."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from posttrain.data.columns import MESSAGES, NAMEABLE_ROLES, PROMPT, Columns, Role, expected_names
from posttrain.data.conversations import Conversation, Conversations
from posttrain.data.layout import Reading
from posttrain.data.messages import Message, as_text_or_messages
from posttrain.data.rejected import UnusableRow
from posttrain.tables import Row, Split, fold, lookup, parse_roles, read_rows

CHOSEN = Role("chosen", ("chosen",), ("chosen_response", "response_chosen"))
REJECTED = Role("rejected", ("rejected",), ("rejected_response", "response_rejected"))


@dataclass(frozen=True)
class Pair(Conversation):
    """Its `messages` end in the chosen reply."""

    rejected: list[Message] = field(default_factory=list)
    """The same conversation, ending in the other reply."""

    @property
    def digest(self) -> bytes:
        other = json.dumps(self.rejected, sort_keys=True, default=str).encode()
        return hashlib.sha256(super().digest + other).digest()


class Pairs:
    """Puts each row in one form, a prompt beside two replies, and reads it as a conversation with each."""

    def __init__(self, source: str, split: Split, reading: Reading) -> None:
        named = parse_roles(reading.columns, [role.name for role in (*NAMEABLE_ROLES, CHOSEN, REJECTED)])
        expected = expected_names((CHOSEN, REJECTED), named)
        table = Columns(
            source, read_rows(source, split=split, expected=expected, encoding=reading.encoding), named
        )
        self._chosen, self._rejected = table.require(CHOSEN), table.require(REJECTED)
        self._prompt = named.get(MESSAGES.name) or table.find(PROMPT)
        self._splits_text = not (self._prompt or reading.prompt_format)
        columns = [
            f"{role}={name}" for role, name in named.items() if role not in (CHOSEN.name, REJECTED.name)
        ]
        reading = replace(reading, columns=[*columns, f"response={self._chosen}"])
        self._conversations = Conversations(source, split, reading, rows=map(self._with_prompt, table.rows))
        self.layout = self._conversations.layout

    def read(self, row: Row, number: int) -> Pair:
        chosen = self._conversations.read(row, number)
        try:
            rejected = self._conversations.read(
                _with(row, {self._chosen: lookup(row, self._rejected)}), number
            )
        except UnusableRow as reason:
            raise UnusableRow(f"{reason}, in `{self._rejected}`") from None
        if chosen.messages == rejected.messages:
            raise UnusableRow("the chosen and the rejected reply are the same")
        unused = tuple(name for name in chosen.unused_columns if fold(name) != fold(self._rejected))
        return Pair(**vars(replace(chosen, unused_columns=unused)), rejected=rejected.messages)

    def _with_prompt(self, row: Row) -> Row:
        """Where both sides hold the whole conversation, what they begin with is the prompt."""
        try:
            one, other = (
                as_text_or_messages(lookup(row, name), flattened=row.storage == "cells")
                for name in (self._chosen, self._rejected)
            )
        except UnusableRow:
            return row  # `read` says what is wrong with it.
        end = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
        if isinstance(one, str):  # The prompt ends with the last whole word that they share.
            end = max(0, *(one.rfind(space, 0, end + 1) for space in " \n")) if self._splits_text else 0
        else:
            end = max((at + 1 for at in range(end) if one[at]["role"] == "user"), default=0)
        parts = {self._prompt or "prompt": one[:end], self._chosen: one[end:], self._rejected: other[end:]}
        return _with(row, parts) if end else row


def _with(row: Row, values: dict[str, Any]) -> Row:
    """A column's name in the file may differ from ours in its case and spacing."""
    replaced = {fold(name) for name in values}
    kept = {name: value for name, value in row.values.items() if fold(name) not in replaced}
    return replace(row, values=kept | values, text=None)
