"""Whether a response's final answer is the gold one: the grader behind `grade`, `eval` and `rl`."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from posttrain.core.errors import UserError
from posttrain.rewards import compare, sentences
from posttrain.rewards.extract import after_thinking, extract
from posttrain.rewards.gold import final_answers, gold_answer
from posttrain.rewards.literals import BRACKETED, literal_kind
from posttrain.rewards.notation import tidy, trim
from posttrain.rewards.options import Options, letter_in
from posttrain.rewards.plain import MAX_ANSWER_CHARACTERS
from posttrain.rewards.scripts import standardised
from posttrain.rewards.structured import find_json, json_value, unfenced
from posttrain.rewards.words import normalised

logger = logging.getLogger(__name__)

_MATCHES = ("auto", "math", "exact", "choice")
_LETTER = re.compile(r"\(?[A-Z]\)?|\([a-z]\)")
_INTERVAL = re.compile(r"\[-?[\d.]++, ?-?[\d.]++\]")
_OPENING = re.compile(r"[\s*]*+(?:(?:the )?(?:final |correct )?(?:answer|option)(?: is)?\b[\s:*]*+)?", re.I)


@dataclass(frozen=True)
class Grade:
    correct: bool
    extracted: str | None  # None: the response gave no answer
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


@lru_cache(maxsize=1024, typed=True)  # the samples of a group share their gold answer
def _grader(answer: str | int | float, match: str, choices: tuple[str, ...]) -> Callable[[str], Grade]:
    """The way of grading that suits a gold answer."""
    if match not in _MATCHES:
        raise UserError(f"match must be one of {', '.join(_MATCHES)}, not {match!r}.")
    written = gold_answer(answer, "exact" if match == "exact" else "auto")
    if not written:
        raise UserError("The gold answer is empty, so nothing can match it. Fill it in or remove the row.")
    gold = _tidied(written)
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
    golds = tuple(map(_tidied, final_answers(answer)))
    return partial(_grade_value, golds, compare.reader_for(gold))


def _tidied(text: str) -> str:
    return trim(tidy(standardised(text)))


def _grade_choice(options: Options, gold: str, reply: str) -> Grade:
    letter = options.picked(standardised(reply))
    return Grade(letter == gold, letter)


def _grade_json(gold: str, match: str, reply: str) -> Grade:
    # [1, 2] is also an interval, which a worked solution may write as an inequality.
    if match != "exact" and _INTERVAL.fullmatch(gold) and not unfenced(reply).startswith("["):
        return _grade_value((gold,), sentences.FORMULAS, reply)
    given = find_json(reply, gold[0])
    return Grade(given is not None and json_value(given) == json_value(gold), given)


def _grade_exact(gold: str, reply: str) -> Grade:
    """The marked answer, or else the whole first line, must be the gold: a list of guesses earns nothing."""

    def words(text: str) -> str:
        return normalised(_tidied(text) or text)

    line = _OPENING.sub("", reply, count=1).partition("\n")[0]
    given = extract(standardised(reply), sentences.PHRASES, marked_only=True) or line
    if words(line) == words(gold) and words(line).startswith(words(given)):
        given = line  # its first sentence ended early, as in "Answer: J. K. Rowling"
    correct = words(given) == words(gold)
    if literal_kind(_tidied(gold)) is BRACKETED:  # these brackets are a sign, not punctuation
        correct = correct and BRACKETED.matches(_tidied(given), _tidied(gold))
    return Grade(correct, words(given) or None)


def _grade_value(golds: tuple[str, ...], reader: sentences.Reader, reply: str) -> Grade:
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
        return Grade(compare.matches_all(given, golds) if golds[1:] else compare.matches(given, gold), given)
    except TimeoutError:
        logger.warning("Comparing %.60r with %.60r passed the time limit; it counts as wrong.", given, gold)
        return Grade(False, given, timed_out=True)
