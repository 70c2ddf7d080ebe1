"""Responses to grade, one for every row, so that results line up with the user's file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from posttrain.core.errors import UserError
from posttrain.data.answers import warn_of_decimal_commas
from posttrain.data.messages import as_text_or_messages, text_of
from posttrain.data.rejected import Rejected, UnusableRow, summarise
from posttrain.data.roles import GOLD, RESPONSE, Columns, expected_names
from posttrain.data.values import as_answer
from posttrain.tables import Row, lookup, parse_roles, read_rows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Response:
    response: str
    answer: str | None
    """None where the row has no usable gold answer."""
    row: int
    """Its place among the source's rows, from 0."""
    where: str


def load_responses(source: str, columns: Sequence[str] = ()) -> list[Response]:
    """Read a file, folder or Hub data set. `columns` holds `ROLE=NAME` strings."""
    chosen = parse_roles(columns, (RESPONSE.name, GOLD.name))
    table = Columns(source, read_rows(source, expected=expected_names((RESPONSE, GOLD), chosen)), chosen)
    response_column, answer_column = table.require(RESPONSE), table.require(GOLD)

    responses, without_gold = [], []
    for number, row in enumerate(table.rows):
        try:
            answer = as_answer(lookup(row, answer_column))
        except UnusableRow as reason:
            answer = None
            without_gold.append(Rejected(number, row.where, str(reason)))
        responses.append(Response(_response(row, response_column), answer, number, row.where))
    if without_gold:
        logger.warning(
            f"No gold answer in {len(without_gold):,} of {len(responses):,} rows: {summarise(without_gold)}."
        )
    warn_of_decimal_commas((response.answer, response.where) for response in responses)
    return responses


def _response(row: Row, column: str) -> str:
    try:
        response = as_text_or_messages(lookup(row, column))
    except UnusableRow as reason:
        raise UserError(
            f"{row.where}: cannot read the response: {reason}. Give each row one response, as text."
        ) from None
    if isinstance(response, str):
        return response
    return next((text_of(turn) for turn in reversed(response) if turn["role"] == "assistant"), "")
