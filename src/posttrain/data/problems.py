"""Problems for RL and evaluation: a prompt, its gold answer, and the row that they came from.

A check that takes a whole column of gold answers to make.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from posttrain.data.columns import ANSWER, GOLD, as_answer
from posttrain.data.layout import RATED_BAD, Exchange, Layout, Reading
from posttrain.data.messages import Message, as_message, text_of
from posttrain.data.rejected import Rejected, UnusableRow, report
from posttrain.tables import Row, Split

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
    tools: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    unused_columns: tuple[str, ...] = field(default=(), compare=False)
    has_later_turns: bool = field(default=False, compare=False)
    """Whether turns after the last user message were dropped, as they would give the answer away."""

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.as_json()).digest()

    def as_json(self) -> bytes:
        extras = [self.tools, self.template_kwargs] if self.tools or self.template_kwargs else []
        return json.dumps([self.prompt, self.answer, *extras], sort_keys=True, default=str).encode()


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


class Problems:
    """Reads the rows of a source as problems."""

    def __init__(self, source: str, split: Split, reading: Reading, *, need_answers: bool = True) -> None:
        """Without `need_answers`, a row with no usable answer is kept, with None as its answer."""
        self.layout, self._need_answers = Layout(source, split, reading, ANSWER), need_answers
        if need_answers and not (self.layout.reply_column or self.layout.is_chat):
            self.layout.table.require(ANSWER)
        self.commas = DecimalCommas()

    def read(self, row: Row, number: int) -> Problem:
        exchange = self.layout.read(row)
        try:
            answer = self._answer(exchange)
        except UnusableRow:
            if self._need_answers:
                raise
            answer = None
        self.commas.note(answer, row.where)
        return Problem(
            *(exchange.prompt, answer, row.values, row.where, exchange.choices, number),
            tools=exchange.tools,
            template_kwargs=exchange.template_kwargs,
            unused_columns=tuple(
                each for each in exchange.unused_columns if each != self.layout.reply_column
            ),
            has_later_turns=len(exchange.later) > (0 if self.layout.reply_column else 1),
        )

    def _answer(self, exchange: Exchange) -> str:
        column, value = self.layout.reply_column, exchange.reply
        if exchange.rated_bad and column not in GOLD.usual:
            raise UnusableRow(RATED_BAD)
        if not column and exchange.later:
            value = text_of(exchange.later[-1])
        if isinstance(value, list) and value and isinstance(value[-1], dict) and "content" in value[-1]:
            value = text_of(as_message(value[-1] | {"role": "assistant"}))  # a completion written as messages
        answer = as_answer(value)
        return self.layout.choices.letter_of(answer, exchange.choices) if exchange.choices else answer


def load_problems(
    source: str,
    *,
    split: Split,
    columns: Sequence[str] = (),
    prompt_format: str | None = None,
    need_answers: bool = True,
    image_folder: str | None = None,
    encoding: str | None = None,
) -> ProblemSet:
    """Read all of a file, folder, Hub data set or builtin into memory.

    `split` picks the part of a source that has several and names none. `columns` holds `ROLE=NAME`
    strings. Without `need_answers`, a row with no usable answer is kept, with None as its answer.
    """
    reading = Reading(columns, prompt_format, image_folder, encoding)
    reader, problems, rejected = Problems(source, split, reading, need_answers=need_answers), [], []
    for number, row in enumerate(reader.layout.table.rows):
        try:
            problems.append(reader.read(row, number))
        except UnusableRow as reason:
            rejected.append(Rejected(number, row.where, str(reason)))
    report(source, len(problems), rejected)
    reader.commas.warn()
    return ProblemSet(
        tuple(problems), tuple(rejected), digest_of(problems), reader.layout.name, reader.layout.defaults
    )


def digest_of(problems: Iterable[Problem]) -> str:
    digest = hashlib.sha256(_DIGEST_VERSION)
    for problem in problems:
        digest.update(problem.as_json())
    return digest.hexdigest()


_DECIMAL_POINT = re.compile(r"-?\d*\.(\d{1,2}|\d{4,})")
_DECIMAL_COMMA = re.compile(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+|\d{1,3}([.\s]\d{3})+,\d+)")


class DecimalCommas:
    """2,5 may be a number or a list, so it is never rewritten."""

    def __init__(self) -> None:
        self._has_points = False
        self._suspect: tuple[str, str] | None = None

    def note(self, answer: str | None, where: str) -> None:
        if answer and _DECIMAL_POINT.fullmatch(answer):
            self._has_points = True
        elif answer and not self._suspect and _DECIMAL_COMMA.fullmatch(answer):
            self._suspect = (where, answer)

    def warn(self) -> None:
        if self._suspect and not self._has_points:
            logger.warning(
                "%s: the answer %r seems to have a decimal comma, but is kept as written and will not match "
                "a number. Save the file with decimal points.",
                *self._suspect,
            )


def warn_of_decimal_commas(answers: Iterable[tuple[str | None, str]]) -> None:
    """Takes (answer, where) pairs."""
    commas = DecimalCommas()
    for answer, where in answers:
        commas.note(answer, where)
    commas.warn()
