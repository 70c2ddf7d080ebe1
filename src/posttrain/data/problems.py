"""Problems for RL and evaluation: a prompt, its gold answer, and the row that they came from."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from posttrain.core.errors import UserError
from posttrain.data.answers import warn_of_decimal_commas
from posttrain.data.builtin import find_builtin
from posttrain.data.prompt_format import PromptFormat
from posttrain.data.prompts import PromptReader
from posttrain.data.rejected import Rejected, UnusableRow, summarise
from posttrain.data.roles import ANSWER, PROMPT, Columns, expected_names
from posttrain.data.values import Message, as_answer
from posttrain.tables import Row, Split, fold, lookup, parse_roles, read_rows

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


@dataclass(frozen=True)
class ProblemSet:
    problems: tuple[Problem, ...]
    rejected: tuple[Rejected, ...]
    digest: str
    """Of the prompts and answers as read, in order: two spellings of one data set share it."""
    layout: str
    """The columns in use, such as `question/answer`, or `verl`."""
    defaults: Mapping[str, object]
    """Settings that suit a builtin data set; empty for any other."""


def load_problems(
    source: str,
    *,
    split: Split,
    columns: Sequence[str] = (),
    prompt_format: str | None = None,
    need_answers: bool = True,
) -> ProblemSet:
    """Read a file, folder, Hub data set or builtin.

    `split` picks the part of a source that has several and names none. `columns` holds `ROLE=NAME`
    strings. Without `need_answers`, a row with no usable answer is kept, with None as its answer.
    """
    chosen = parse_roles(columns, (PROMPT.name, ANSWER.name))
    template = None if prompt_format is None else PromptFormat(prompt_format)
    defaults: Mapping[str, object] = {}
    rows: Iterable[Row]
    if found := find_builtin(source, split):
        builtin, split = found
        rows = (Row(values, f"{source} row {n}") for n, values in enumerate(builtin.generate(split), 1))
        template, defaults = template or PromptFormat(builtin.prompt_format), dict(builtin.defaults)
    else:
        expected = [*expected_names((PROMPT, ANSWER), chosen), *(template.fields if template else ())]
        rows = read_rows(source, split=split, expected=expected)

    table = Columns(source, rows, chosen)
    prompts = PromptReader(table, template)
    answer_column = table.require(ANSWER) if need_answers else table.find(ANSWER)
    if answer_column and fold(answer_column) in map(fold, prompts.fields.values()):
        logger.warning("%s: the prompts include the answer column, %r.", source, answer_column)

    problems, rejected = [], []
    for number, row in enumerate(table.rows):
        try:
            prompt, answer = prompts.read(row), _answer(row, answer_column, need_answers)
            problems.append(Problem(prompt, answer, row.values, row.where))
        except UnusableRow as reason:
            rejected.append(Rejected(number, row.where, str(reason)))
    if not problems:
        raise UserError(
            f"{source} has no usable rows: {summarise(rejected)}. "
            "Fix them, or choose other columns with --column prompt=NAME and --column answer=NAME."
        )
    if rejected:
        total = len(problems) + len(rejected)
        logger.warning(f"Left out {len(rejected):,} of {total:,} rows: {summarise(rejected)}.")
    warn_of_decimal_commas((problem.answer, problem.where) for problem in problems)

    layout = _layout(prompts.fields.values(), answer_column)
    return ProblemSet(tuple(problems), tuple(rejected), _digest(problems), layout, defaults)


def _answer(row: Row, column: str | None, needed: bool) -> str | None:
    try:
        return as_answer(lookup(row, column)) if column else None
    except UnusableRow:
        if needed:
            raise
        return None


def _layout(prompt_columns: Iterable[str], answer_column: str | None) -> str:
    if answer_column == "reward_model.ground_truth":
        return "verl"
    return "+".join(prompt_columns) + (f"/{answer_column}" if answer_column else "")


def _digest(problems: Iterable[Problem]) -> str:
    digest = hashlib.sha256(_DIGEST_VERSION)
    for problem in problems:
        digest.update(json.dumps([problem.prompt, problem.answer], sort_keys=True, default=str).encode())
    return digest.hexdigest()
