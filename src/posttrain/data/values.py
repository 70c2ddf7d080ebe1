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
FAILED_CELL = re.compile(r"nan|NaN|NAN|(?i:#n/a|#(div/0|value|ref|num|null)!|#name\?)")
_PLACEHOLDER = re.compile(rf"{FAILED_CELL.pattern}|(?i:null|n/a)")
# In JSON, the undoubled backslash of \frac, \boxed, \times or \text makes a control character.
_EATEN_BACKSLASH = re.compile(r"[\x08\x0c][a-z]|\t(imes|ext|heta)")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_PRINTED_LIST_OF_ONE = re.compile(r"""\s*\[\s*("[^"]*"|'[^']*')\s*\]\s*""")


def is_absent(value: Any) -> bool:
    return value is None or value is MISSING or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    return is_absent(value) or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any) -> str:
    """Text is returned exactly as written. Any other value is spelled as JSON spells it."""
    if is_absent(value):
        return ""
    if isinstance(value, dict | list | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    elif isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    elif isinstance(value, float | Decimal):
        value = _plain_number(Decimal(str(value)))
    text = str(value)
    if not text.isascii() and _HALF_CHARACTER.search(text):
        raise UnusableRow("text that is not valid Unicode")
    return text


def tidied(text: str) -> str:
    """With one kind of line end, space and accent, and no spaces at either end."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\xa0", " ")).strip(" \t\0")


def as_answer(value: Any) -> str:
    """A gold answer for grading, with one spelling for 18, 18.0, "18.0" and ["18"]."""
    if isinstance(value, str) and _PRINTED_LIST_OF_ONE.fullmatch(value):
        value = parse_printed(value)
    while isinstance(value, list) and len(value) <= 1 and not any(isinstance(each, dict) for each in value):
        value = value[0] if value else None
    if _holds_alternatives(value):
        raise UnusableRow("the answer holds several values; pick one with --column answer=NAME.FIELD")
    if isinstance(value, str) and _EATEN_BACKSLASH.search(value):
        raise UnusableRow("the answer has LaTeX whose backslash was not doubled in JSON")
    if isinstance(value, str) and _TYPESET_NUMBER.fullmatch(value.strip()):
        value = unicodedata.normalize("NFKC", value).replace("−", "-").replace(" ", "")
    text = tidied(str(value) if isinstance(value, bool) else as_text(value)).strip()
    if not text:
        raise UnusableRow("empty answer")
    if _PLACEHOLDER.fullmatch(text):
        raise UnusableRow(f"the answer is the placeholder {text}")
    if _WHOLE_WITH_POINT.fullmatch(text) or _WITH_EXPONENT.fullmatch(text):
        return _plain_number(Decimal(text))
    return text


def _holds_alternatives(value: Any) -> bool:
    """A list of plain values, or SQuAD's and TriviaQA's objects, could be one answer or any of several."""
    if isinstance(value, dict):
        return isinstance(value.get("text") or value.get("aliases"), list)
    return isinstance(value, list) and not any(isinstance(each, dict) for each in value)


def without_nulls(value: Any) -> Any:
    """Undoes Parquet's padding, which gives every object of a column all the fields that any of them has."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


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
