"""Reads and prints numbers as people write them: 7B, 7e9, 1,024, 0,978 and 45%."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from posttrain.core.errors import UserError

_LEAST, _MOST = 1e-12, 1e40
_POWERS = {"": 0, "%": -2, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_POWERS |= {"thousand": 3, "million": 6, "billion": 9, "bn": 9, "trillion": 12}
_NUMBER = re.compile(rf"([-+]?)([\d.,]*\d[.,]?)(e[-+]?\d{{1,3}})?({'|'.join(_POWERS)})", re.ASCII)
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}") for mark in ".,"}
_ABSENT = re.compile(r"|[-–—?]+|[-+]?(nan|inf|infinity)|none|null|#?n/?a|#[a-z/0]+[!?]")
_UNIT = re.compile(r"[(\[]\s*([^()\[\]]+?)s?\s*[)\]]\s*$")


def parse(value: Any, *, count: bool = True, decimal_comma: bool = False) -> float:
    """Returns the number in a cell or a flag, or NaN if the value is absent.

    In `1,024`, the comma groups thousands if the number is a `count`, such as of tokens, and is a decimal
    mark if it is a loss or a score. A column with a `decimal_comma` groups by points instead.
    """
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return float(value) if -1e100 < value < 1e100 else math.nan
    text = unicodedata.normalize("NFKC", "" if value is None else str(value)).lower().replace("−", "-")
    text = re.sub(r"(?<=\d)[\s_'’](?=\d{3})|\s(?=[a-z%]+$)", "", text.strip().removeprefix("'"))
    if _ABSENT.fullmatch(text):
        return math.nan
    if not (match := _NUMBER.fullmatch(text)):
        raise UserError(f"{value!r:.40} is not a number. Write it like 0.45, 45%, 360M, 7B or 7e9.")
    sign, digits, exponent, suffix = match.groups("")
    grouping = "." if decimal_comma else ","
    if count and not exponent and _GROUPED[grouping].fullmatch(digits):
        digits = digits.replace(grouping, "")
    elif sum(map(digits.count, ".,")) > 1:
        grouping = re.findall("[.,]", digits)[0]
        whole = digits if _GROUPED[grouping].fullmatch(digits) else re.split(r"[.,](?=\d*$)", digits)[0]
        if not _GROUPED[grouping].fullmatch(whole) or grouping in digits[len(whole) :]:
            raise UserError(f"{value!r:.40} is not a number. Write it with one decimal mark.")
        digits = digits.replace(grouping, "")
    return parse(Decimal(sign + digits.replace(",", ".") + exponent).scaleb(_POWERS[suffix]))


def positive(text: str, *, count: bool = True) -> float:
    """Reads a number from a flag. Within the limits set here, a law's powers and products stay finite."""
    if not _LEAST <= (number := parse(text, count=count)) <= _MOST:
        raise UserError(
            f"give a number above 0 (from {_LEAST:g} to {_MOST:g}), such as 0.45, 45%, 360M or 7e9."
        )
    return number


def unit_of(column: str) -> tuple[str, float]:
    """A heading without its unit, and the unit's worth: `Size (B)` gives "Size" and 1e9."""
    if match := _UNIT.search(column):
        unit = match[1].lower()
        if unit in _POWERS or re.fullmatch(r"1e\d\d?", unit):
            return column[: match.start()].strip(), 10.0 ** _POWERS[unit] if unit in _POWERS else float(unit)
    return column, 1.0


def short(number: float) -> str:
    """Prints three significant figures, as sizes are spoken: 135M, 7B."""
    number = float(f"{number:.3g}")
    for suffix in "TBMK":
        if 1 <= (scaled := abs(number) / 10 ** _POWERS[suffix.lower()]) < 1000:
            return f"{math.copysign(scaled, number):.3g}{suffix}"
    return f"{number:.3g}"


def shown(number: float) -> str:
    """Prints four significant figures for a score or an exponent, 7B for a size, and 2.5e+14 for FLOPs."""
    if abs(number) >= 1e14:
        return f"{number:.3g}"
    return short(number) if abs(number) >= 1e4 else f"{number:.4g}"


def span(low: float | None, high: float | None) -> str:
    if low is None or math.isinf(low):
        return "out of reach"
    return f"{shown(low)} or more" if high is None or math.isinf(high) else f"{shown(low)} to {shown(high)}"
