"""Grading short answers as text, as visual question answering does, and the letters of multiple choice."""

import re
import string
import unicodedata
from collections.abc import Sequence

from posttrain.rewards.grader import Grade, final_answer, grade_math

_NUMBERS = {
    word: str(value)
    for value, word in enumerate(
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    )
}
_ARTICLES = ("a", "an", "the")
_WORD = re.compile(r"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|[^\W_]+")
_OPENING = re.compile(
    r"[\s*]*(?:(?:the )?(?:final |correct )?(?:answer|option)(?: is)?\b[\s:*]*)?", re.IGNORECASE
)
_LETTER_FIRST = re.compile(r"\(?([A-Z])(?:[.):*]|\s*$|\n)|\(?([a-z])[.)]?\s*$")
_LETTER_NAMED = re.compile(
    r"(?:(?i:answer(?: is)?)[\s:*]+\(?|\\boxed\{)([A-Z])\b(?! (?:or|and) [A-Z]\b| [a-z])"
)


def normalised(text: str) -> str:
    """Without case, punctuation or articles, and with small numbers as digits."""
    folded = re.sub(r"(?<=\d),(?=\d{3}\b)|['’]", "", unicodedata.normalize("NFKC", text).casefold())
    words = [_NUMBERS.get(word, word) for word in _WORD.findall(folded)]
    return " ".join([word for word in words if word not in _ARTICLES] or words) or text.strip()


def grade_exact(response: str, gold: str) -> Grade:
    """The whole of the response's first line must be the answer: a list of guesses earns nothing."""
    answer = normalised(_after_opening(response).partition("\n")[0])
    return Grade(bool(answer) and answer == normalised(gold), answer or None)


def grade_choice(response: str, gold: str, choices: Sequence[str]) -> Grade:
    """A response gives a letter first, or names one as its answer, or is the text of an option."""
    text, options = _after_opening(response), [normalised(each) for each in choices]
    letters = string.ascii_uppercase[: len(choices) or None]
    found = [(first[1] or first[2]).upper()] if (first := _LETTER_FIRST.match(text)) else []
    found += _LETTER_NAMED.findall(response)[-1:]
    found += [letters[options.index(normalised(text))]] if normalised(text) in options else []
    letter = next((each for each in found if each in letters), None)
    return Grade(letter == gold.strip("(). ").upper(), letter)


def _after_opening(response: str) -> str:
    return _OPENING.sub("", response, count=1).strip()


def gold_answer(answer: str | int | float | None, match: str = "auto") -> str:
    """The final answer to show and count; empty if there is none."""
    return final_answer(answer) if match in ("auto", "math") else str(answer or "").strip()


def grade(
    response: str,
    answer: str | int | float,
    *,
    match: str = "auto",
    choices: Sequence[str] = (),
    thinking: bool = False,
) -> Grade:
    """Grade a response against a gold answer, or a worked solution that holds one."""
    _, closed, reply = response.rpartition("</think>")
    if "<think>" in reply or (thinking and not closed):
        return Grade(False, None)
    if match == "choice" or (match == "auto" and choices):
        return grade_choice(reply, str(answer), choices)
    return grade_exact(reply, str(answer)) if match == "exact" else grade_math(reply, answer)
