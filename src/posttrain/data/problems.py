"""Reads rows that have gold answers: problems for RL and evaluation, and responses for `grade`."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from posttrain.core.errors import UserError
from posttrain.data.columns import (
    ANSWER,
    CHOICES,
    GOLD,
    IMAGE,
    RESPONSE,
    Columns,
    as_answer,
    as_list,
    as_text,
    expected_names,
    parse_printed,
)
from posttrain.data.layout import RATED_BAD, Layout, ParsedRow, Reading
from posttrain.data.messages import Message, as_message, as_text_or_messages, text_of
from posttrain.data.prompts import ChoiceReader
from posttrain.data.rejected import Rejected, UnusableRow, report, summarise
from posttrain.tables import Row, Split, lookup, parse_roles, read_rows

logger = logging.getLogger(__name__)


_DIGEST_VERSION = b"posttrain problems 1\n"
_PRINTED_REPLY = re.compile(r"""\s*\[\s*\{.*["'](?:role|from)["']: *["'](?:assistant|gpt)["']""", re.S)
_DECIMAL_POINT = re.compile(r"-?\d*\.(\d{1,2}|\d{4,})")
_DECIMAL_COMMA = re.compile(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+|\d{1,3}([.\s]\d{3})+,\d+)")


@dataclass(frozen=True)
class Problem:
    prompt: str | list[Message]
    answer: str | None
    """The gold answer as written, which may be a worked solution."""
    columns: Mapping[str, Any]
    """The whole row, untouched, for users' reward functions."""
    where: str
    choices: tuple[str, ...] = ()
    """The options of a multiple-choice question, whose answer is then a letter."""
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
    """A hash of the prompts and answers, in order. It does not depend on the file format."""
    layout: str
    """The layout's name, such as `verl`, or else the columns in use, such as `question/answer`."""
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
        parsed = self.layout.read(row)
        try:
            answer = self._answer(parsed)
        except UnusableRow:
            if self._need_answers:
                raise
            answer = None
        self.commas.note(answer, row.where)
        return Problem(
            *(parsed.prompt, answer, row.values, row.where, parsed.choices, number),
            tools=parsed.tools,
            template_kwargs=parsed.template_kwargs,
            unused_columns=tuple(each for each in parsed.unused_columns if each != self.layout.reply_column),
            # Without an answer column, one later turn is the answer, and so is not lost.
            has_later_turns=len(parsed.later) > (0 if self.layout.reply_column else 1),
        )

    def _answer(self, parsed: ParsedRow) -> str:
        column, value = self.layout.reply_column, parsed.reply
        if parsed.rated_bad and column not in GOLD.usual:
            raise UnusableRow(RATED_BAD)
        if not column and parsed.later:
            value = text_of(parsed.later[-1])
        if isinstance(value, list) and value and isinstance(value[-1], dict) and "content" in value[-1]:
            value = text_of(as_message(value[-1] | {"role": "assistant"}))  # a completion written as messages
        answer = as_answer(value)
        return self.layout.choices.letter_of(answer, parsed.choices) if parsed.choices else answer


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


@dataclass(frozen=True)
class Response:
    """A response to grade. Its other fields mean what they do in `Problem`."""

    response: str
    answer: str | None
    row: int
    where: str
    choices: tuple[str, ...] = ()
    has_image: bool = False


def load_responses(source: str, columns: Sequence[str] = (), encoding: str | None = None) -> list[Response]:
    """Gives one response for every row, even one with no gold answer, so results line up with the file."""
    chosen = parse_roles(columns, [role.name for role in (RESPONSE, GOLD, CHOICES, IMAGE)])
    rows = read_rows(source, expected=expected_names((RESPONSE, GOLD), chosen), encoding=encoding)
    table = Columns(source, rows, chosen)
    response_column, answer_column = table.require(RESPONSE), table.require(GOLD)
    options, image_column = ChoiceReader(table, answer_column), table.find(IMAGE)

    responses, without_gold, commas = [], [], DecimalCommas()
    for number, row in enumerate(table.rows):
        try:
            choices, written = options.read(row), as_answer(lookup(row, answer_column))
            answer = options.letter_of(written, choices) if choices else written
        except UnusableRow as reason:
            choices, answer = (), None
            without_gold.append(Rejected(number, row.where, str(reason)))
        commas.note(answer, row.where)
        has_image = any(as_list(lookup(row, image_column))) if image_column else False
        responses.append(
            Response(_response(row, response_column), answer, number, row.where, choices, has_image)
        )
    if without_gold:
        logger.warning(
            f"No gold answer in {len(without_gold):,} of {len(responses):,} rows: {summarise(without_gold)}."
        )
    commas.warn()
    return responses


def _response(row: Row, column: str) -> str:
    value = lookup(row, column)
    if row.storage == "cells" and isinstance(value, str) and _PRINTED_REPLY.match(value):
        value = parse_printed(value)  # a cell can hold messages only as text
    is_text = isinstance(value, str) or (isinstance(value, dict) and not value.keys() & {"role", "from"})
    try:
        response = as_text(value) if is_text else as_text_or_messages(value)
    except UnusableRow as reason:
        raise UserError(
            f"{row.where}: cannot read the response: {reason}. Give each row one response, as text."
        ) from None
    if isinstance(response, str):
        return response
    return next((text_of(turn) for turn in reversed(response) if turn["role"] == "assistant"), "")


class DecimalCommas:
    """Warns if answers such as 2,5 seem to be decimals. They may be lists, so they are never rewritten."""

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
