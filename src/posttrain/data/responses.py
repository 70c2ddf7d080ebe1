"""Responses to grade, one for every row, so that results line up with the user's file."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from posttrain.core.errors import UserError
from posttrain.data.columns import (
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
from posttrain.data.messages import as_text_or_messages, text_of
from posttrain.data.problems import warn_of_decimal_commas
from posttrain.data.prompts import ChoiceReader
from posttrain.data.rejected import Rejected, UnusableRow, summarise
from posttrain.tables import Row, lookup, parse_roles, read_rows

logger = logging.getLogger(__name__)

_ROLES = (RESPONSE, GOLD, CHOICES, IMAGE)
_PRINTED_REPLY = re.compile(r"""\s*\[\s*\{.*["'](?:role|from)["']: *["'](?:assistant|gpt)["']""", re.S)


@dataclass(frozen=True)
class Response:
    response: str
    answer: str | None
    """None where the row has no usable gold answer."""
    row: int
    """Its place among the source's rows, from 0."""
    where: str
    choices: tuple[str, ...] = ()
    """Of a multiple-choice question, whose answer is then a letter."""
    has_image: bool = False


def load_responses(source: str, columns: Sequence[str] = (), encoding: str | None = None) -> list[Response]:
    """Read a file, folder or Hub data set. `columns` holds `ROLE=NAME` strings."""
    chosen = parse_roles(columns, tuple(role.name for role in _ROLES))
    rows = read_rows(source, expected=expected_names((RESPONSE, GOLD), chosen), encoding=encoding)
    table = Columns(source, rows, chosen)
    response_column, answer_column = table.require(RESPONSE), table.require(GOLD)
    options, image_column = ChoiceReader(table, answer_column), table.find(IMAGE)

    responses, without_gold = [], []
    for number, row in enumerate(table.rows):
        try:
            choices, written = options.read(row), as_answer(lookup(row, answer_column))
            answer = options.letter_of(written, choices) if choices else written
        except UnusableRow as reason:
            choices, answer = (), None
            without_gold.append(Rejected(number, row.where, str(reason)))
        has_image = any(as_list(lookup(row, image_column))) if image_column else False
        responses.append(
            Response(_response(row, response_column), answer, number, row.where, choices, has_image)
        )
    if without_gold:
        logger.warning(
            f"No gold answer in {len(without_gold):,} of {len(responses):,} rows: {summarise(without_gold)}."
        )
    warn_of_decimal_commas((response.answer, response.where) for response in responses)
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
