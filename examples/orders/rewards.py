"""One reward for the form of an order, and one for its content."""

from typing import Any

from pydantic import BaseModel, ValidationError


class Order(BaseModel, extra="forbid", strict=True):
    item: str
    quantity: int
    city: str
    urgent: bool


def follows_schema(completions, **kwargs):
    return [float(bool(_fields(messages[-1]["content"]))) for messages in completions]


def right_fields(completions, completion, **kwargs):
    """`completion` is the data's column of that name, which holds the right order."""
    given = [_fields(messages[-1]["content"]) for messages in completions]
    return [len(own & _fields(right)) / 4 for own, right in zip(given, completion, strict=True)]


def _fields(text: str) -> set[tuple[str, Any]]:
    try:
        return set(Order.model_validate_json(text))
    except ValidationError:
        return set()
