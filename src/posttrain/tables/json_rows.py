"""Reads the rows of JSON Lines, of a JSON array, or of the one list inside a JSON object."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from posttrain.tables.row import Row, too_deep, too_large
from posttrain.tables.text import first_lines, read_lines, read_pieces

_CHUNK = 1 << 16
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_WHOLE_VALUES = re.compile(rf'(?:(?:[^",]++|{_STRING})*+,)++')
_LAST_COMMA = r",(?=\s*[\]}])"  # is left by deleting a list's last row, and is dropped
_TOKEN = re.compile(rf"{_STRING}|[-+.\w]++|{_LAST_COMMA}")
# Python's `json` writes these, but ijson refuses them, or reads half a surrogate pair as "?". So a scalar
# that holds one passes through ijson as a string that starts with NUL, and `json` then parses it.
_BEYOND_IJSON = re.compile(r"NaN|Infinity|\\u(?:[dD][89a-fA-F]|0000)|[0-9](?:[0-9]{18}|[eE][-+]?[0-9]{3})")
_NEEDS_MENDING = re.compile(f"{_BEYOND_IJSON.pattern}|{_LAST_COMMA}")


def read_json(path: Path, encoding: str | None) -> Iterator[Row]:
    """Go by the content, since `.json` files often hold JSON Lines, and the reverse."""
    start = first_lines(path, 2, encoding)
    if not start:
        return _line_rows(path, encoding)
    is_lines = start[0].startswith("{") and start[0] != "{"
    if is_lines and not re.search(r"\.(jsonl|ndjson)(\.gz)?$", path.name, re.IGNORECASE):
        is_lines = len(start) == 2 and start[0].endswith("}") and start[1].startswith("{")
    return _line_rows(path, encoding) if is_lines else _Document(path, encoding).rows()


def _line_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    place = f"{path} line"
    for number, line in enumerate(map(str.strip, read_lines(path, encoding=encoding)), 1):
        if line:
            where = f"{place} {number}"
            yield _row(_parsed(line, where), where, path, line)


class _Document:
    """Builds rows from ijson's events, so only one row is in memory."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self._events = self._parse(read_pieces(path, _CHUNK, encoding=encoding))
        self._line = 1
        self._rows = 0
        self._size = 0  # of the text parsed since the last row

    def rows(self) -> Iterator[Row]:
        for event, value in self._events:
            if event == "start_array":
                yield from map(self._next_row, self._items())
            elif event == "start_map":
                yield from self._object_rows()
            else:
                yield self._next_row(self._value(event, value))

    def _object_rows(self) -> Iterator[Row]:
        """The rows of the object's one list of objects; without such a list, the object is a row."""
        fields: dict[str, Any] = {}
        rows_key = None
        for key in self._keys():
            event, value = next(self._events)
            if event != "start_array":
                fields[key] = self._value(event, value)
                continue
            fields[key] = []
            for item in self._items():
                if rows_key != key and (fields[key] or not isinstance(item, dict)):
                    fields[key].append(item)
                    continue
                if rows_key not in (None, key):
                    raise UserError(
                        f"{self._path} holds more than one list of rows: {rows_key!r} and {key!r}. "
                        "Save the one you want as a file of its own."
                    )
                rows_key = key
                yield self._next_row(item)
        if rows_key is None:
            if all(isinstance(value, dict | list) for value in fields.values()):
                raise UserError(
                    f"{self._path} holds no list of rows. Save one object for each row "
                    "(from pandas, with orient='records')."
                )
            yield self._next_row(fields)

    def _next_row(self, value: Any) -> Row:
        self._rows, self._size = self._rows + 1, 0
        return _row(value, f"{self._path} row {self._rows}", self._path, None)

    def _value(self, event: str, value: Any, depth: int = 0) -> Any:
        if event == "string":
            return _parsed(value[1:], self._where()) if value.startswith("\0") else value
        if depth > MAX_NESTING:
            raise too_deep(self._where())
        if event == "start_map":
            return {key: self._value(*next(self._events), depth + 1) for key in self._keys()}
        return list(self._items(depth + 1)) if event == "start_array" else value

    def _items(self, depth: int = 0) -> Iterator[Any]:
        for event, value in self._events:
            if event == "end_array":
                return
            yield self._value(event, value, depth)

    def _keys(self) -> Iterator[str]:
        for event, key in self._events:
            if event == "end_map":
                return
            yield self._value("string", key)

    def _parse(self, pieces: Iterator[str]) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True, use_float=True)
        try:
            for text in filter(None, self._whole_values(pieces)):  # to ijson, nothing means the end
                parser.send((_TOKEN.sub(_for_ijson, text) if _NEEDS_MENDING.search(text) else text).encode())
                yield from events
                events.clear()
                self._line += text.endswith("\n")
            parser.close()
        except ijson.JSONError as error:
            raise _ijson_error(error, self._where()) from None
        yield from events

    def _whole_values(self, pieces: Iterator[str]) -> Iterator[str]:
        """Yields lines, and cuts a long one only between values. A comma stays with what follows it."""
        rest, searched = "", 0
        for piece in pieces:
            rest += piece
            self._size += len(piece)
            if self._size > MAX_ROW_CHARACTERS + 4 * _CHUNK:
                raise too_large(self._where())
            if piece.endswith("\n"):
                body = rest.rstrip()
                text, rest = (body[:-1] + "\n", ",") if body.endswith(",") else (rest, "")
                searched = 0
                yield text
            elif len(rest) > 2 * searched:  # or the search through a long string would be quadratic
                end = whole.end() - 1 if (whole := _WHOLE_VALUES.match(rest)) else 0
                text, rest, searched = rest[:end], rest[end:], len(rest) - end
                yield text
        yield rest

    def _where(self) -> str:
        return f"{self._path} line {self._line}"


def _for_ijson(token: re.Match[str]) -> str:
    if token[0] == ",":
        return ""
    return json.dumps("\0" + token[0]) if _BEYOND_IJSON.search(token[0]) else token[0]


def _row(value: Any, where: str, path: Path, text: str | None) -> Row:
    if not isinstance(value, dict):
        raise UserError(
            f'{where}: a row must be an object such as {{"question": ..., "answer": ...}}, '
            f"but this is {json.dumps(value)[:40]}."
        )
    return Row(value, where, path, text)


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep(where) from None
    except json.JSONDecodeError as error:
        after = "" if error.msg.startswith("Unterminated") else text[error.pos : error.pos + 30]
        raise _syntax_error(error.msg.removesuffix(" at"), text[: error.pos], after, where) from None
    except ValueError:
        raise UserError(f"{where}: a number has too many digits. Put it in quotes.") from None


def _ijson_error(error: Exception, where: str) -> UserError:
    """ijson's message has the cause, then the text around the fault, which it puts in column 40."""
    message = error.args[0] if isinstance(error.args[0], bytes) else str(error).encode()
    first, _, rest = message.partition(b"\n")
    around = rest.partition(b"\n")[0]
    cause, before, after = (part.decode(errors="ignore") for part in (first, around[:39], around[39:]))
    return _syntax_error(cause.partition(": ")[2].rstrip("."), before, after, where)


def _syntax_error(cause: str, before: str, after: str, where: str) -> UserError:
    before, after = before.rstrip(), after.strip()
    if not after:
        advice = "It ends too soon: complete or remove the row."
    elif after.startswith("```"):
        advice = "Remove the Markdown code fence."
    elif after.startswith(("//", "/*", "#")):
        advice = "Remove the comment."
    elif after.startswith(("'", "True", "False", "None")):
        advice = "This looks like printed Python: write the file with json.dumps."
    elif after == "," or (before.endswith(",") and after[0] in "]}"):
        advice = "Remove the trailing comma."
    elif "escape" in cause or "\\" in cause:
        advice = "Double each backslash, as in \\\\sqrt."
    else:
        advice = "Fix or remove the row."
    return UserError(f"{where}: not valid JSON ({cause}{f' at {after!r}' if after else ''}). {advice}")
