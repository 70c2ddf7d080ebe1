"""Problems for RL and evaluation: a prompt, its gold answer, and the row that they came from."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from posttrain.data.answers import warn_of_decimal_commas
from posttrain.data.layout import Exchange, Layout, Reading
from posttrain.data.messages import Message, as_message, text_of
from posttrain.data.rejected import Rejected, UnusableRow, report
from posttrain.data.roles import ANSWER
from posttrain.data.values import as_answer
from posttrain.tables import Row, Split, lookup

logger = logging.getLogger(__name__)

_DIGEST_VERSION = b"posttrain problems 1\n"


@dataclass(frozen=True)
class Problem:
    prompt: str | list[Message]
    answer: str | None
    """The gold answer as written, which may be a worked solution."""
    columns: Mapping[str, Any]
    """The whole row, untouched, for users' reward functions."""
    where: str
    choices: tuple[str, ...] = ()
    """Of a multiple-choice question, whose answer is then a letter."""
    row: int = 0


@dataclass(frozen=True)
class ProblemSet:
    problems: tuple[Problem, ...]
    rejected: tuple[Rejected, ...]
    digest: str
    """Of the prompts and answers as read, in order: two spellings of one data set share it."""
    layout: str
    """Its name, such as `verl`, or else the columns in use, such as `question/answer`."""
    defaults: Mapping[str, object]
    """Settings that suit a builtin data set; empty for any other."""


def load_problems(
    source: str,
    *,
    split: Split,
    columns: Sequence[str] = (),
    prompt_format: str | None = None,
    need_answers: bool = True,
    image_folder: str | None = None,
) -> ProblemSet:
    """Read a file, folder, Hub data set or builtin.

    `split` picks the part of a source that has several and names none. `columns` holds `ROLE=NAME`
    strings. Without `need_answers`, a row with no usable answer is kept, with None as its answer.
    """
    layout = Layout(source, split, Reading(columns, prompt_format, image_folder), ANSWER)
    if need_answers and not (layout.reply_column or layout.is_chat):
        layout.table.require(ANSWER)

    problems, rejected, answered = [], [], []
    for number, row in enumerate(layout.table.rows):
        try:
            exchange = layout.read(row)
            answer = _answer(row, layout, exchange, need_answers)
            problems.append(Problem(exchange.prompt, answer, row.values, row.where, exchange.choices, number))
            answered += [row.where] if exchange.later and layout.reply_column else []
        except UnusableRow as reason:
            rejected.append(Rejected(number, row.where, str(reason)))
    report(source, len(problems), rejected)
    if answered:
        logger.warning(
            "%s: the turns after the last user message are left out of the prompt, here and in later rows, "
            "since they would give the answer away.",
            answered[0],
        )
    warn_of_decimal_commas((problem.answer, problem.where) for problem in problems)
    return ProblemSet(tuple(problems), tuple(rejected), _digest(problems), layout.name, layout.defaults)


def _answer(row: Row, layout: Layout, exchange: Exchange, needed: bool) -> str | None:
    column = layout.reply_column
    value = lookup(row, column) if column else text_of(exchange.later[-1]) if exchange.later else None
    try:
        if isinstance(value, list) and value and isinstance(value[-1], dict) and "content" in value[-1]:
            value = text_of(as_message(value[-1] | {"role": "assistant"}))  # a completion written as messages
        answer = as_answer(value)
        return layout.choices.letter_of(answer, exchange.choices) if exchange.choices else answer
    except UnusableRow:
        if needed:
            raise
        return None


def _digest(problems: Iterable[Problem]) -> str:
    digest = hashlib.sha256(_DIGEST_VERSION)
    for problem in problems:
        digest.update(json.dumps([problem.prompt, problem.answer], sort_keys=True, default=str).encode())
    return digest.hexdigest()
