"""The grader behind `grade`, `eval` and `rl`, which says whether a response's final answer is right.

It finds the answer with `extract.py` or `options.py`, and compares it with the gold answer in `matching.py`.
"""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from posttrain.core.errors import UserError
from posttrain.rewards import matching
from posttrain.rewards.extract import (
    FORMULAS,
    PHRASES,
    SentenceReader,
    after_thinking,
    extract,
    standing_boxes,
)
from posttrain.rewards.matching import BRACKETED, find_json, json_value, literal_kind, normalised, unfenced
from posttrain.rewards.notation import (
    ANSWER_IS,
    MAX_ANSWER_CHARACTERS,
    composed,
    standardised,
    tidy,
    tidy_answer,
    trim,
)
from posttrain.rewards.options import Options, letter_in

logger = logging.getLogger(__name__)


_MATCHES = ("auto", "math", "exact", "choice")
_LETTER = re.compile(r"\(?[A-Z]\)?|\([a-z]\)")
_INTERVAL = re.compile(r"\[-?[\d.]++, ?-?[\d.]++\]")
_OPENING = re.compile(r"[\s*]*+(?:(?:the )?(?:final |correct )?(?:answer|option)(?: is)?\b[\s:*]*+)?", re.I)
_STATED = re.compile(
    rf"(?:\banswer is\b:?|^(?:final )?answer:|^A:|答案：|答え：|(?:{ANSWER_IS})[:：]?)", re.I | re.M
)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)


@dataclass(frozen=True)
class Grade:
    correct: bool
    extracted: str | None  # None if the response gave no answer
    timed_out: bool = False


def grade(
    response: str,
    answer: str | int | float,
    *,
    match: str = "auto",
    choices: Sequence[str] = (),
    thinking: bool = False,
) -> Grade:
    """Grade a response against a gold answer, or a worked solution that holds one. Safe from any thread.

    `match` is auto, math, exact or choice. `choices` are the options' texts. `thinking` says that the prompt
    opened a <think> block, so a response that never closes it has no answer.
    """
    grade_reply = _grader(answer, match, tuple(map(str, choices)))
    reply = after_thinking(response, thinking)
    return grade_reply(reply) if reply else Grade(False, None)


def gold_answer(answer: str | int | float | None, match: str = "auto") -> str:
    """The final answer to show and count; empty if there is none. For `choice`, it is a letter."""
    final = ", ".join(_final_answers(answer))
    tidied = tidy_answer(final)
    if match == "choice":
        return letter_in(tidied) or ""
    return final if tidied or match == "exact" else ""


def _final_answers(gold: str | int | float | None) -> list[str]:
    """The gold answer without the working around it. A solution that boxes several answers has them all."""
    if gold is None or (isinstance(gold, float) and math.isnan(gold)):
        return []
    answer = str(gold).strip()
    if json_value(answer) is not None:
        return [answer]
    answer = after_thinking(answer) or answer
    answer = (_TAGGED.findall(answer) or [answer])[-1].strip()
    if answer.endswith("```") and json_value(fenced := unfenced(composed(answer))) is not None:
        return [fenced]
    last_line = answer.rpartition("\n")[2]
    if "####" in last_line:
        answer = last_line.rpartition("####")[2]
    if boxed := standing_boxes(answer):
        return boxed
    if "####" in answer:
        answer = answer.rpartition("####")[2].strip().partition("\n")[0]
    elif _STATED.search(last_line):
        answer = _STATED.split(answer)[-1].rstrip(".。। ").removesuffix("です")
    return [answer.strip()]


@lru_cache(maxsize=1024, typed=True)  # the samples of a group share their gold answer
def _grader(answer: str | int | float, match: str, choices: tuple[str, ...]) -> Callable[[str], Grade]:
    """Chooses the way of grading that suits a gold answer, as a function of the reply."""
    if match not in _MATCHES:
        raise UserError(f"match must be one of {', '.join(_MATCHES)}, not {match!r}.")
    written = gold_answer(answer, "exact" if match == "exact" else "auto")
    if not written:
        raise UserError("The gold answer is empty, so nothing can match it. Fill it in or remove the row.")
    gold = tidy_answer(written)
    if match == "choice" or (match == "auto" and choices) or (match != "exact" and _LETTER.fullmatch(gold)):
        options = Options(choices)
        letter = options.named(gold) or letter_in(gold)
        if not letter or letter not in options.letters:
            raise UserError(f"The gold answer {written[:60]!r} is not the letter or text of an option.")
        return partial(_grade_choice, options, letter)
    if json_value(written) is not None:
        return partial(_grade_json, written, match)
    if match == "exact":
        return partial(_grade_exact, written)
    golds = tuple(map(tidy_answer, _final_answers(answer)))
    return partial(_grade_value, golds, matching.reader_for(gold))


def _grade_choice(options: Options, gold: str, reply: str) -> Grade:
    letter = options.picked(standardised(reply))
    return Grade(letter == gold, letter)


def _grade_json(gold: str, match: str, reply: str) -> Grade:
    # [1, 2] is also an interval, which a worked solution may write as an inequality.
    if match != "exact" and _INTERVAL.fullmatch(gold) and not unfenced(reply).startswith("["):
        return _grade_value((gold,), FORMULAS, reply)
    given = find_json(reply, gold[0])
    return Grade(given is not None and json_value(given) == json_value(gold), given)


def _grade_exact(gold: str, reply: str) -> Grade:
    """The marked answer, or else the whole first line, must be the gold: a list of guesses earns nothing."""

    def words(text: str) -> str:
        return normalised(tidy_answer(text) or text)

    line = _OPENING.sub("", reply, count=1).partition("\n")[0]
    given = extract(standardised(reply), PHRASES, marked_only=True) or line
    if words(line) == words(gold) and words(line).startswith(words(given)):
        given = line  # its first sentence ended early, as in "Answer: J. K. Rowling"
    correct = words(given) == words(gold)
    if literal_kind(tidy_answer(gold)) is BRACKETED:  # these brackets are a sign, not punctuation
        correct = correct and BRACKETED.matches(tidy_answer(given), tidy_answer(gold))
    return Grade(correct, words(given) or None)


def _grade_value(golds: tuple[str, ...], reader: SentenceReader, reply: str) -> Grade:
    reply, gold = standardised(reply), ", ".join(golds)
    given = gold if trim(tidy(reply)) == gold else extract(reply, reader)
    if given is None or given == gold:
        return Grade(given is not None, given)
    if max(len(given), len(gold)) > MAX_ANSWER_CHARACTERS:
        logger.warning(
            "The answer %.40r... is over %d characters, so it counts as wrong.",
            max(given, gold, key=len),
            MAX_ANSWER_CHARACTERS,
        )
        return Grade(False, given)
    try:
        correct = matching.matches_all(given, golds) if len(golds) > 1 else matching.matches(given, gold)
        return Grade(correct, given)
    except TimeoutError:
        logger.warning("Comparing %.60r with %.60r passed the time limit; it counts as wrong.", given, gold)
        return Grade(False, given, timed_out=True)
