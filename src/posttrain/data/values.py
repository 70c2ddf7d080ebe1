"""Cells read as text, answers and lists, alike from every file format."""

import ast
import json
import math
import re
import unicodedata
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

from posttrain.data.rejected import UnusableRow
from posttrain.tables import MISSING

# Spreadsheets and word processors set numbers with a true minus sign and no-break spaces.
_TYPESET_NUMBER = re.compile(r"[-−]?(\d+|\d{1,3}([\xa0\u202f]\d{3})+)(\.\d+)?")
_WHOLE_WITH_POINT = re.compile(r"-?(0|[1-9]\d*)\.0+", re.ASCII)
_WITH_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d?", re.ASCII)
_FAILED_CELL = re.compile(r"nan|#n/a|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)
_PLACEHOLDER = re.compile(rf"{_FAILED_CELL.pattern}|null|n/a", re.IGNORECASE)
# In JSON, the undoubled backslash of \frac, \boxed, \times or \text makes a control character.
_EATEN_BACKSLASH = re.compile(r"[\x08\x0c][a-z]|\t(imes|ext|heta)")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_PRINTED_LIST_OF_ONE = re.compile(r"""\s*\[\s*("[^"]*"|'[^']*')\s*\]\s*""")


def is_absent(value: Any) -> bool:
    return value is None or value is MISSING or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    """Spaces at the ends go, but line breaks stay: a ready-made prompt may end in one on purpose."""
    if is_absent(value):
        return ""
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False, default=str)
    elif isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    elif isinstance(value, float | Decimal):
        value = _plain_number(Decimal(str(value)))
    text = str(value)
    if _HALF_CHARACTER.search(text):
        raise UnusableRow("text that is not valid Unicode")
    text = text.replace("\r\n", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text).strip(" \t\0")


def as_answer(value: Any) -> str:
    """The gold answer as written, but with one spelling for 18, 18.0, "18.0" and ["18"]."""
    if isinstance(value, str) and _PRINTED_LIST_OF_ONE.fullmatch(value):
        value = parse_printed(value)
    while isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, dict | list):
        raise UnusableRow("the answer holds several values; pick one with --column answer=NAME.FIELD")
    if isinstance(value, str) and _EATEN_BACKSLASH.search(value):
        raise UnusableRow("the answer has LaTeX whose backslash was not doubled in JSON")
    if isinstance(value, str) and _TYPESET_NUMBER.fullmatch(value.strip()):
        value = unicodedata.normalize("NFKC", value).replace("−", "-").replace(" ", "")
    text = as_text(value).strip()
    if not text:
        raise UnusableRow("empty answer")
    if _PLACEHOLDER.fullmatch(text):
        raise UnusableRow(f"the answer is the placeholder {text}")
    if _WHOLE_WITH_POINT.fullmatch(text) or _WITH_EXPONENT.fullmatch(text):
        return _plain_number(Decimal(text))
    return text


def as_reply(text: str) -> str:
    """A response is kept as written, unless it is only a number, which spreadsheets respell."""
    if _FAILED_CELL.fullmatch(text):
        raise UnusableRow(f"the response is the placeholder {text}")
    is_number = any(form.fullmatch(text) for form in (_TYPESET_NUMBER, _WITH_EXPONENT))
    return as_answer(text) if is_number else text


def as_list(value: Any) -> list[Any]:
    """A list, one that was flattened into a cell, or a lone value."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_printed(value)
    return value if isinstance(value, list) else [] if is_absent(value) or value == "" else [value]


def parse_printed(text: str) -> Any:
    """A list that was flattened into a cell, as JSON or as Python prints it; failing that, the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("error")  # an undoubled backslash is no Python literal
        return json.loads(json.dumps(ast.literal_eval(text.strip())))  # only what JSON could have held
    return text


def _plain_number(number: Decimal) -> str:
    text = format(number, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text
