"""Rows of JSON Lines, of a JSON array, or of the one list inside a JSON object."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_ROW_CHARACTERS
from posttrain.tables.row import Row, too_deep, too_large
from posttrain.tables.text import first_lines, read_lines, read_pieces

_CHUNK = 1 << 16
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def read_json(path: Path) -> Iterator[Row]:
    """Go by the content, since `.json` files often hold JSON Lines, and the reverse."""
    start = first_lines(path, 2)
    if not start or not start[0].startswith("{") or start[0] == "{":
        return _Document(path).rows()
    named_as_lines = re.search(r"\.(jsonl|ndjson)(\.gz)?$", path.name, re.IGNORECASE)
    if named_as_lines or (len(start) == 2 and start[0].endswith("}") and start[1].startswith("{")):
        return _line_rows(path)
    return _Document(path).rows()


def _line_rows(path: Path) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, read_lines(path)), 1):
        if line:
            where = f"{path} line {number}"
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _broken(error, where) from None
            yield _row(value, where, path, line)


class _Document:
    """Walks the outer brackets itself and hands each row to `json`, so only one row is in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pieces = read_pieces(path, _CHUNK)
        self._text = ""
        self._at = 0
        self._lines_dropped = 0
        self._rows = 0
        self._last_value = ""

    def rows(self) -> Iterator[Row]:
        while first := self._peek():
            if first == "[":
                yield from (self._next_row(self._value(), self._last_value) for _ in self._items("]"))
            elif first == "{":
                yield from self._object_rows()
            else:
                raise self._expected("'[' or '{'")

    def _object_rows(self) -> Iterator[Row]:
        """The rows of the object's one list of objects; without such a list, the object is a row."""
        fields: dict[str, Any] = {}
        rows_key = None
        for _ in self._items("}"):
            if self._peek() != '"':
                raise self._expected("a name in double quotes")
            key = self._value()
            self._take(":")
            if self._peek() != "[":
                fields[key] = self._value()
                continue
            fields[key] = []
            for _ in self._items("]"):
                item = self._value()
                if rows_key != key and (fields[key] or not isinstance(item, dict)):
                    fields[key].append(item)
                    continue
                if rows_key not in (None, key):
                    raise UserError(
                        f"{self._path} holds more than one list of rows: {rows_key!r} and {key!r}. "
                        "Save the one you want as a file of its own."
                    )
                rows_key = key
                yield self._next_row(item, self._last_value)
        if rows_key is None:
            if all(isinstance(value, dict | list) for value in fields.values()):
                raise UserError(
                    f"{self._path} holds no list of rows. Save one object for each row "
                    "(from pandas, with orient='records')."
                )
            yield self._next_row(fields, None)

    def _next_row(self, value: Any, text: str | None) -> Row:
        self._rows += 1
        return _row(value, f"{self._path} row {self._rows}", self._path, text)

    def _items(self, closer: str) -> Iterator[None]:
        """Step through an array or object, pausing at each item for the caller to consume it."""
        self._at += 1
        while self._peek() != closer:
            yield
            if self._peek() != closer:
                self._take(",")
        self._at += 1

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if not (ran_out and self._read_more()):
                    raise _broken(error, self._where(error.pos)) from None
            except (ValueError, RecursionError) as error:
                raise _broken(error, self._where(self._at)) from None
            else:
                if not (self._near_end(end) and self._read_more()):  # a number may go on
                    self._last_value, self._at = self._text[self._at : end], end
                    return value

    def _near_end(self, position: int) -> bool:
        return len(self._text) - position < len("-Infinity")

    def _take(self, mark: str) -> None:
        if self._peek() != mark:
            raise self._expected(repr(mark))
        self._at += 1

    def _peek(self) -> str:
        """Move to the next character that is not white space; "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found.group()

    def _read_more(self) -> bool:
        """Double the unread text, so that parsing a long row again and again stays linear."""
        unread = len(self._text) - self._at
        if unread > MAX_ROW_CHARACTERS:
            raise too_large(self._where(self._at))
        pieces, size = [], 0
        while size < max(unread, _CHUNK) and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            size += len(piece)
        if pieces:
            self._lines_dropped += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + "".join(pieces), 0
        return bool(pieces)

    def _where(self, position: int) -> str:
        line = self._lines_dropped + self._text.count("\n", 0, position) + 1
        return f"{self._path} line {line}"

    def _expected(self, what: str) -> UserError:
        return _broken(json.JSONDecodeError(f"Expecting {what}", self._text, self._at), self._where(self._at))


def _row(value: Any, where: str, path: Path, text: str | None) -> Row:
    if not isinstance(value, dict):
        raise UserError(
            f'{where}: a row must be an object such as {{"question": ..., "answer": ...}}, '
            f"but this is {json.dumps(value)[:40]}."
        )
    return Row(value, where, path, text)


def _broken(error: ValueError | RecursionError, where: str) -> UserError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    if not isinstance(error, json.JSONDecodeError):
        return UserError(f"{where}: a number has too many digits. Put it in quotes.")
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 30].strip()
    if not after or error.msg.startswith("Unterminated"):
        advice = "It ends too soon: complete or remove the row."
    elif after.startswith("```"):
        advice = "Remove the Markdown code fence."
    elif after.startswith(("//", "/*", "#")):
        advice = "Remove the comment."
    elif after.startswith(("'", "True", "False", "None")):
        advice = "This looks like printed Python: write the file with json.dumps."
    elif after == "," or (before.endswith(",") and after[0] in "]}"):
        advice = "Remove the trailing comma."
    elif "escape" in error.msg:
        advice = "Double each backslash, as in \\\\sqrt."
    else:
        advice = "Fix or remove the row."
    cause = error.msg.removesuffix(" at") + (f" at {after!r}" if after else "")
    return UserError(f"{where}: not valid JSON ({cause}). {advice}")
