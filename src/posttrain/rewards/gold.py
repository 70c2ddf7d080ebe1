"""The final answer of a gold answer, which may be a worked solution."""

import math
import re

from posttrain.rewards.extract import after_thinking, standing_boxes
from posttrain.rewards.notation import tidy, trim
from posttrain.rewards.options import letter_in
from posttrain.rewards.scripts import ANSWER_IS, composed, standardised
from posttrain.rewards.structured import json_value, unfenced

_STATED = re.compile(
    rf"(?:\banswer is\b:?|^(?:final )?answer:|^A:|答案：|答え：|(?:{ANSWER_IS})[:：]?)", re.I | re.M
)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)


def gold_answer(answer: str | int | float | None, match: str = "auto") -> str:
    """The final answer to show and count; empty if there is none. For `choice`, it is a letter."""
    final = ", ".join(final_answers(answer))
    tidied = trim(tidy(standardised(final)))
    if match == "choice":
        return letter_in(tidied) or ""
    return final if tidied or match == "exact" else ""


def final_answers(gold: str | int | float | None) -> list[str]:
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
