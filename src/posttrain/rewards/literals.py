"""Answers that are written with digits but are not sums: dates, times, phone numbers, versions and codes."""

import re
from collections.abc import Callable
from typing import NamedTuple

from posttrain.rewards.plain import read_number

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_HALF_DAY = r" ?[ap]\.?m\b"
_TIME = rf"\d\d?(?::\d\d){{1,2}}(?:{_HALF_DAY})?|\d\d?{_HALF_DAY}"
_DATE = "|".join(
    [
        r"\d{4}(?P<mark>[-/.])\d\d?(?P=mark)\d\d?",
        r"\d\d?(?P<mark_>[-/.])\d\d?(?P=mark_)\d{4}",
        r"\d{4} ?[年년] ?\d\d? ?[月월] ?\d\d? ?[日일]",
        rf"{_MONTH} {_DAY},? \d{{4}}",
        rf"{_DAY}(?: of |[ -]){_MONTH}(?:,? |-)\d{{4}}",
    ]
)
_CLOCK = re.compile(rf"(?:T| at |,? )({_TIME})$", re.I)
_PHONE = (
    r"(?=(?:[ ().+-]{0,2}\d){7})"
    r"(?:\+\d{1,15}|\(\d{2,5}\) ?\d{2,8}|0\d{1,5}(?= )|\d{1,6}(?=-))"
    r"(?:(?:[ .-]| ?\(\d{1,5}\) ?)\d{1,10}){0,6}"
)
_CODE = "|".join(
    [
        r"v\d++(?:\.\d++)*+(?:[-+.]?[a-z\d]++)*+|\d++(?:\.\d++){2,}+(?:[-+.]?[a-z\d]++)*+",  # versions
        r"\d++(?: ?- ?\d++)++|\d++(?:[/:]\d++){2,}+|0\d/\d++|\d++/0\d",  # ranges, scores, parts of dates
        r"0\d{3,}+",  # AIME pads its numbers to three digits, so a code has four or more
        # No formula has a digit straight after a letter, or capitals with a number hyphened on.
        r"(?![\w.-]{0,40}(?:sqrt|log|ln|sin|cos|tan|pi)\d)"
        r"(?=[\w.-]{0,40}(?:[a-z]\d|[a-z]-\d\d|[a-z]{2}-\d|\d-[a-z]{2}))[a-z\d]++(?:[-.][a-z\d]++)*+",
    ]
)
_AMOUNT = r"\d++(?:, ?\d{3})*+(?:\.\d++)?%?"
_BRACKETED_GOLD = re.compile(r"\(\d++(?:,\d{3})*+(?:\.\d++)?%?\)")


class Literal(NamedTuple):
    """How one kind of answer is written, and whether two spellings of it are the same."""

    pattern: re.Pattern[str]
    same: Callable[[str, str], bool]

    def matches(self, given: str, gold: str) -> bool:
        """Words may stand around the answer, as in "version 1.2.3", but no other number or denial."""
        found = self.pattern.search(given)
        if not found or re.search(r"\d|\b(?:not|or)\b", given.replace(found[0], " ", 1)):
            return False
        return self.same(found[0], gold)


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _date(text: str) -> tuple[object, ...]:
    """Year, month, day and time. 03/01/2024 may be in March or January, so it equals neither spelled out."""
    clock = _CLOCK.search(text)
    date, time = (text[: clock.start()], _times(clock[1])[-1]) if clock else (text, 0)
    parts = _numbers(date)
    if month := re.search(_MONTH, date, re.I):
        return parts[1], _MONTHS.index(month[0][:3].lower()) + 1, parts[0], time
    if date[:4].isdigit():
        return *parts, time
    first, second, year = parts
    if first == second or max(first, second) > 12:
        return year, min(first, second), max(first, second), time
    return "either order", first, second, year, time


def _times(text: str) -> list[int]:
    """Seconds since midnight as the clock shows them and, with a.m. or p.m., as they are meant."""
    hours, minutes, seconds = [*_numbers(text), 0, 0][:3]
    readings = [hours]
    if text.lower().endswith("m"):
        readings.append(hours % 12 + (12 if "p" in text.lower() else 0))
    return [(hour * 60 + minutes) * 60 + seconds for hour in readings]


def _same_time(given: str, gold: str) -> bool:
    ours, theirs = _times(given), _times(gold)
    return ours[1] == theirs[1] if len(ours) == len(theirs) == 2 else not set(ours).isdisjoint(theirs)


def _code(text: str) -> str:
    return re.sub(r"^v(?=\d++\.)| ", "", text.casefold())


def _same_negative(given: str, gold: str) -> bool:
    """Accounts write -7 as (7)."""
    ours, theirs = (
        read_number(re.sub(r"^\((.*)\)$", r"-\1", text.replace(" ", ""))) for text in (given, gold)
    )
    return bool(ours and theirs and ours.equals(theirs))


def _kind(pattern: str, same: Callable[[str, str], bool]) -> Literal:
    return Literal(re.compile(rf"(?<![\w.+/-])(?<!\d:)(?:{pattern})(?!\w|[-./:]\w)", re.I), same)


BRACKETED = _kind(rf"\({_AMOUNT}\)|-?{_AMOUNT}", _same_negative)
_KINDS = [
    _kind(rf"(?:{_DATE})(?:(?:T| at |,? )(?:{_TIME}))?", lambda given, gold: _date(given) == _date(gold)),
    _kind(_TIME, _same_time),
    _kind(rf"{_PHONE}|\d{{7,15}}", lambda given, gold: re.findall(r"\d", given) == re.findall(r"\d", gold)),
    _kind(_CODE, lambda given, gold: _code(given) == _code(gold)),
]
_DIFFERENCE = re.compile(r"(?=.*[a-z])(?!.*[a-z]\d)[a-z\d]+-[a-z\d]+")  # x-10 is a formula, X-10 a code
_NUMBER_LOOKALIKE = re.compile(rf"0\d{{3,}}|0\d/\d+|\d+/0\d|\d\d?{_HALF_DAY}", re.I)


def literal_kind(gold: str) -> Literal | None:
    """The kind that a tidied gold answer is, or None if it is a number, a formula or words."""
    if _BRACKETED_GOLD.fullmatch(gold):
        return BRACKETED
    if _DIFFERENCE.fullmatch(gold) or (read_number(gold) and not _NUMBER_LOOKALIKE.fullmatch(gold)):
        return None
    return next((kind for kind in _KINDS if kind.pattern.fullmatch(gold)), None)
