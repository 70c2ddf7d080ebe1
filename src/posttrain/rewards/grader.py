"""Whether a response's final answer is the gold one."""

import logging
import math
import re
from dataclasses import dataclass

from posttrain.core.errors import UserError
from posttrain.rewards import sentences, symbolic
from posttrain.rewards.extract import Reader, extract
from posttrain.rewards.notation import boxes, tidy, trim
from posttrain.rewards.plain import MAX_ANSWER_CHARACTERS, Number, read_number

logger = logging.getLogger(__name__)

_STATED_GOLD = re.compile(r"(?:\banswer is\b:?|^(?:final )?answer:|^A:)", re.I | re.M)
_CHOICE = re.compile(r"\(?([A-H])\)?")
_WORDS = re.compile(r"(?=.*?[^\W\d_]{3}|(?i:no)$)(?:[^\W_]|[ ',.]|(?<=[a-z]{2})-)++")
_ARTICLE = re.compile(r"^(?:the|an?) ")
_NAME = re.compile(r"([a-zA-Z]) ?=")
_SEVERAL = re.compile(r"[;<>]|, |,[^\d]|\b(?:or|and)\b|=.*,.*=")
_BEYOND_ARITHMETIC = re.compile(r"[\^!]|sqrt|\\(?!times|cdot|div|frac)[a-zA-Z]")
_TRAILING_UNIT = re.compile(r"(?<=[\d}i]) (?!(?:pi|sqrt)\b)[a-z]{2,}+(?: [a-z]{2,}+)?(?:\^[23])?$")


@dataclass(frozen=True)
class Grade:
    correct: bool
    extracted: str | None  # None: the response gave no answer
    timed_out: bool = False


def final_answer(gold: str | int | float | None) -> str:
    """A gold answer without the worked solution around it; empty if there is none."""
    if gold is None or (isinstance(gold, float) and math.isnan(gold)):
        return ""
    answer = str(gold).strip()
    last_line = answer.rpartition("\n")[2]
    if "####" in last_line:
        answer = last_line.rpartition("####")[2]
    if found := list(boxes(answer)):
        answer = found[-1].text
    elif "####" in answer:
        answer = answer.rpartition("####")[2].strip().partition("\n")[0]
    elif _STATED_GOLD.search(last_line):
        answer = _STATED_GOLD.split(answer)[-1].rstrip(". ")
    return answer.strip() if trim(tidy(answer)) else ""


def grade_math(response: str, answer: str | int | float) -> Grade:
    """Grade a response against a gold answer, or a worked solution that holds one. Safe from any thread."""
    gold = trim(tidy(final_answer(answer)))
    if not gold:
        raise UserError("The gold answer is empty, so nothing can match it. Fill it in or remove the row.")
    if trim(tidy(response)) == gold:
        return Grade(True, gold)
    given = extract(response, _reader(gold))
    if given is None:
        return Grade(False, None)
    try:
        return Grade(_matches(given, gold), given)
    except TimeoutError:
        logger.warning("Comparing %.60r with %.60r passed the time limit; it counts as wrong.", given, gold)
        return Grade(False, given, timed_out=True)


def _reader(gold: str) -> Reader:
    if _gold_number(gold):
        return sentences.numbers
    return sentences.choices if _CHOICE.fullmatch(gold) else sentences.phrases


def _matches(given: str, gold: str) -> bool:
    if given == gold:
        return True
    if max(len(given), len(gold)) > MAX_ANSWER_CHARACTERS:
        logger.warning(
            "The answer %.40r... is over %d characters, so it counts as wrong.",
            max(given, gold, key=len),
            MAX_ANSWER_CHARACTERS,
        )
        return False
    if number := _gold_number(gold):
        return _matches_number(given, gold, number)
    if choice := _CHOICE.fullmatch(gold):
        return set(sentences.choices(given, True)) == {choice[1]}
    if _WORDS.fullmatch(gold) and not re.search(r"\d,| (?:and|or) -?\d", gold):
        return _ARTICLE.sub("", given.casefold()) == _ARTICLE.sub("", gold.casefold())
    return symbolic.equivalent(_TRAILING_UNIT.sub("", given), _TRAILING_UNIT.sub("", gold))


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


grade = grade_math
