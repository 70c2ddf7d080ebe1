"""Tells what kind a gold answer is, and compares an extracted answer with it in the way that suits.

The kinds are plain numbers, words, formulas, literals such as dates, and JSON.
"""

import json
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from posttrain.rewards import extract, symbolic
from posttrain.rewards.extract import ALTERNATIVE, SentenceReader
from posttrain.rewards.notation import NON_LATIN, Number, boxes, composed, read_number, standardised

_WORDS = re.compile(
    rf"(?=.*?(?:[^\W\d_]{{3}}|[{NON_LATIN}])|(?i:no)$)(?:[^\W_]|[ ',.{NON_LATIN}]|(?<=[a-z]{{2}})-)++"
)
# A Chinese or Japanese sentence has no spaces to show where its answer ends.
_COPULA = re.compile(r"^.*[是为は] ?|(?:です|である|입니다)$")
_ARTICLE = re.compile(r"^(?:the|an?) ")
_NAME = re.compile(r"([a-zA-Z]) ?=")
_SEVERAL = re.compile(r"[;<>]|, |,[^\d]|\b(?:or|and)\b|=.*,.*=")
_BEYOND_ARITHMETIC = re.compile(r"[\^!]|sqrt|\\(?!times|cdot|div|frac)[a-zA-Z]")
_TRAILING_UNIT = re.compile(r"(?<=[\d}i]) (?!(?:pi|sqrt)\b)[a-z]{2,}+(?: [a-z]{2,}+)?(?:\^[23])?$")
_LIST_TOKEN = re.compile(r"[(\[{]|[)\]}]|(?:[,;](?!\d{3}\b) ?| (?=and |or ))(?:and |or )?")


def reader_for(gold: str) -> SentenceReader:
    """Chooses how to search sentences for an answer of the same kind as `gold`."""
    if kind := literal_kind(gold):
        return extract.shaped_like(kind.pattern)
    if _gold_number(gold):
        return extract.NUMBERS
    formula = _TRAILING_UNIT.sub("", gold)
    is_formula = not _is_words(gold) and extract.formulas(formula, False) == [formula]
    return extract.FORMULAS if is_formula else extract.PHRASES


def matches(given: str, gold: str) -> bool:
    """Both are in tidy notation. Raises TimeoutError if a formula cannot be compared within the limits."""
    if given == gold:
        return True
    if kind := literal_kind(gold):
        return kind.matches(given, gold)
    if number := _gold_number(gold):
        return _matches_number(given, gold, number)
    if _is_words(gold):
        forms = [_ARTICLE.sub("", form.casefold()) for form in (given, _COPULA.sub("", given).strip('" '))]
        return _ARTICLE.sub("", gold.casefold()) in forms
    return symbolic.equivalent(_TRAILING_UNIT.sub("", given), _TRAILING_UNIT.sub("", gold))


def matches_all(given: str, golds: tuple[str, ...]) -> bool:
    """Whether a list holds every one of several gold answers, in any order, and nothing else."""
    if r"\pm" in given or given.startswith(r"\{"):
        return matches(given, ", ".join(golds))
    ours, theirs = _entries(given), [entry for gold in golds for entry in _entries(gold)]
    return all(any(matches(entry, gold) for entry in ours) for gold in theirs) and all(
        any(matches(entry, gold) for gold in theirs) for entry in ours
    )


def _entries(answer: str) -> list[str]:
    """A list's entries. A comma inside brackets, or in a date, separates none."""
    if literal_kind(answer):
        return [answer]
    entries, start, depth = [], 0, 0
    for token in _LIST_TOKEN.finditer(answer):
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
        elif depth == 0:
            entries.append(answer[start : token.start()].strip())
            start = token.end()
    return list(dict.fromkeys([*entries, answer[start:].strip()]))


def _is_words(gold: str) -> bool:
    return bool(_WORDS.fullmatch(gold)) and not re.search(r"\d,| (?:and|or) -?\d", gold)


def _gold_number(gold: str) -> Number | None:
    """The gold's value if it is a plain number, with or without a name: "5" or "x = 5"."""
    name = _NAME.match(gold)
    return read_number(gold[name.end() :].strip() if name else gold)


def _matches_number(given: str, gold: str, expected: Number) -> bool:
    names = {name[1] for text in (given, gold) if (name := _NAME.match(text))}
    if len(names) > 1 or _SEVERAL.search(given):
        return False
    result = given.rpartition("=")[2].strip()
    if number := read_number(result):
        return number.equals(expected)
    # 2^{10} is a way to write 1024, but 23 \times 17 leaves to the grader the sum that was set.
    if not _BEYOND_ARITHMETIC.search(result):
        return False
    return symbolic.equivalent(_TRAILING_UNIT.sub("", result), str(expected.value))


_SMALL_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBER_WORDS = {word: str(value) for value, word in enumerate(_SMALL_NUMBERS)}
_ARTICLES = ("a", "an", "the")
# The vowel signs of Indian scripts and Thai are part of a word, though \w leaves them out.
_WORD = re.compile(rf"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|(?:[^\W_]|(?!・)[{NON_LATIN}])+")


def normalised(text: str) -> str:
    """Drops case, punctuation and articles, and writes small numbers as digits, as visual QA scoring does."""
    folded = unicodedata.normalize("NFKC", standardised(text)).casefold()
    words = [
        _NUMBER_WORDS.get(word, word)
        for word in _WORD.findall(re.sub(r"(?<=\d),(?=\d{3}\b)|['’]", "", folded))
    ]
    return " ".join([word for word in words if word not in _ARTICLES] or words) or text.strip()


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


class LiteralKind(NamedTuple):
    """A kind of answer that has digits but is not a number, such as a date, phone number or version."""

    pattern: re.Pattern[str]
    same: Callable[[str, str], bool]

    def matches(self, given: str, gold: str) -> bool:
        """Words may stand around the answer, as in "version 1.2.3", but no other number or denial."""
        found = self.pattern.search(given)
        if not found or re.search(r"\d|\b(?:not|or)\b", given.replace(found[0], " ", 1)):
            return False
        return self.same(found[0], gold)


def _integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _date(text: str) -> tuple[object, ...]:
    """Year, month, day and time. 03/01/2024 may be in March or January, so it equals neither spelled out."""
    clock = _CLOCK.search(text)
    date, time = (text[: clock.start()], _times(clock[1])[-1]) if clock else (text, 0)
    parts = _integers(date)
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
    hours, minutes, seconds = [*_integers(text), 0, 0][:3]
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


def _literal(pattern: str, same: Callable[[str, str], bool]) -> LiteralKind:
    return LiteralKind(re.compile(rf"(?<![\w.+/-])(?<!\d:)(?:{pattern})(?!\w|[-./:]\w)", re.I), same)


BRACKETED = _literal(rf"\({_AMOUNT}\)|-?{_AMOUNT}", _same_negative)
_LITERAL_KINDS = [
    _literal(rf"(?:{_DATE})(?:(?:T| at |,? )(?:{_TIME}))?", lambda given, gold: _date(given) == _date(gold)),
    _literal(_TIME, _same_time),
    _literal(
        rf"{_PHONE}|\d{{7,15}}", lambda given, gold: re.findall(r"\d", given) == re.findall(r"\d", gold)
    ),
    _literal(_CODE, lambda given, gold: _code(given) == _code(gold)),
]
_DIFFERENCE = re.compile(r"(?=.*[a-z])(?!.*[a-z]\d)[a-z\d]+-[a-z\d]+")  # x-10 is a formula, X-10 a code
_NUMBER_LOOKALIKE = re.compile(rf"0\d{{3,}}|0\d/\d+|\d+/0\d|\d\d?{_HALF_DAY}", re.I)


def literal_kind(gold: str) -> LiteralKind | None:
    """The kind that a tidied gold answer is, or None if it is a number, a formula or words."""
    if _BRACKETED_GOLD.fullmatch(gold):
        return BRACKETED
    if _DIFFERENCE.fullmatch(gold) or (read_number(gold) and not _NUMBER_LOOKALIKE.fullmatch(gold)):
        return None
    return next((kind for kind in _LITERAL_KINDS if kind.pattern.fullmatch(gold)), None)


_FENCE = re.compile(r"^[ \t]*+```[\w ]*+\n(.*?)(?:```[ \t]*+$|\Z)", re.M | re.S)
_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')
_BRACKET = re.compile(r"[\[\]{}]")
_SIDE_BY_SIDE = re.compile(rf"[\s,;]*+(?:(?:{ALTERNATIVE}|and)\s++)*+", re.I)


def json_value(text: str) -> Any:
    """The object or array that the whole text is, in a form that `==` compares. None if it is not one."""
    if not text.startswith(("{", "[")):
        return None
    try:
        return _comparable(
            json.loads(
                text,
                parse_int=Decimal,
                parse_float=Decimal,
                parse_constant=_refuse,
                object_pairs_hook=_object,
            )
        )
    except (ValueError, ArithmeticError, RecursionError):
        return None


def unfenced(text: str) -> str:
    """The contents of the last code fence, or all of a text that has none."""
    return str((_FENCE.findall(text) or [text])[-1]).strip()


def find_json(reply: str, opening: str) -> str | None:
    """What the reply offers as JSON that starts with the bracket `opening`, valid or not."""
    reply = composed(reply).rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if json_value(reply) is not None or _FENCE.search(reply):
        return unfenced(reply) or None
    if boxed := list(boxes(reply)):
        return re.sub(r"\\left|\\right|\\(?=[{}])", "", boxed[-1].text) or None
    spans = _bracketed(reply)
    wanted = [span for span in spans if span.startswith(opening)] or spans
    if not wanted:
        return None
    return wanted[0] if reply.startswith(wanted[0]) else wanted[-1]


def _bracketed(text: str) -> list[str]:
    """The outermost bracketed parts. A stray bracket or a rival stays attached, which makes them invalid."""
    spans: list[list[int]] = []
    depth = position = 0
    while token := (_JSON_TOKEN if depth else _BRACKET).search(text, position):
        position = token.end()
        if token[0] in ("{", "["):
            if not depth and not (spans and _SIDE_BY_SIDE.fullmatch(text, spans[-1][1], token.start())):
                spans.append([token.start(), position])
            depth += 1
        elif token[0] in ("}", "]") and spans:
            depth, spans[-1][1] = max(depth - 1, 0), position
    if depth:
        spans[-1][1] = len(text)
    return [text[start:end] for start, end in spans]


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {composed(key): _comparable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_comparable(each) for each in value]
    if isinstance(value, bool):  # to Python, true equals 1
        return (value,)
    return composed(value) if isinstance(value, str) else value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return value


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
