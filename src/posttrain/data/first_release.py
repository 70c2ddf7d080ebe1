"""What version 0.1.0 did to a row before it took its digest.

That version tidied users' text, so the digests in its folders are of the tidied rows. Doing the same here
tells the data that such a folder was made from, now read as written, from data that has since changed.
"""

import re
from dataclasses import replace
from typing import Any

from posttrain.data.columns import FAILED_CELL, as_answer, tidied
from posttrain.data.rejected import UnusableRow
from posttrain.tables import Row, fold

_NUMBER = re.compile(r"[-−]?(\d+|\d{1,3}( \d{3})+)(\.\d+)?|-?\d(\.\d+)?[eE][-+]\d\d?")
_NEVER_TIDIED = ("tool_calls", "reasoning_content", "reasoning", "thinking", "name")


def altered(row: Row, reply_column: str | None, tools_column: str | None) -> Row:
    values = {}
    for name, value in row.values.items():
        if fold(name) != fold(tools_column or ""):
            value = _tidied(value)
        if fold(name) == fold(reply_column or ""):
            value = _respelled(value)
        values[name] = value
    return replace(row, values=values, storage="cells")  # it took any string that held messages for a chat


def _tidied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: each if key in _NEVER_TIDIED else _tidied(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_tidied(each) for each in value]
    return tidied(value) if isinstance(value, str) else value


def _respelled(reply: Any) -> Any:
    if isinstance(reply, bool):
        return str(reply)
    if isinstance(reply, dict) and "role" not in reply:
        raise UnusableRow("an object where text should be")
    if not isinstance(reply, str):
        return reply
    if FAILED_CELL.fullmatch(reply.lower()) or re.match(r'\s*\[\s*\{\s*"(value|from)"\s*:', reply):
        raise UnusableRow("a placeholder, or JSON that was taken for a broken chat")
    return as_answer(reply) if _NUMBER.fullmatch(reply) else reply
