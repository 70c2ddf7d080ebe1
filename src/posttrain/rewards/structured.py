"""JSON answers: finding the one that a response gives, and comparing it by value."""

import json
import re
from decimal import Decimal
from typing import Any

from posttrain.rewards.extract import ALTERNATIVE
from posttrain.rewards.notation import boxes, composed

_FENCE = re.compile(r"^[ \t]*+```[\w ]*+\n(.*?)(?:```[ \t]*+$|\Z)", re.M | re.S)
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')
_BRACKET = re.compile(r"[\[\]{}]")
_SIDE_BY_SIDE = re.compile(rf"[\s,;]*+(?:(?:{ALTERNATIVE}|and)\s++)*+", re.I)


def json_value(text: str) -> Any:
    """The object or array that the whole text is, in a form that `==` compares. None if it is not one."""
    if not text.startswith(("{", "[")):
        return None
    try:
        return _comparable(
            json.loads(
                text,
                parse_int=Decimal,
                parse_float=Decimal,
                parse_constant=_refuse,
                object_pairs_hook=_object,
            )
        )
    except (ValueError, ArithmeticError, RecursionError):
        return None


def unfenced(text: str) -> str:
    """The contents of the last code fence, or all of a text that has none."""
    return str((_FENCE.findall(text) or [text])[-1]).strip()


def find_json(reply: str, opening: str) -> str | None:
    """What the reply offers as JSON that starts with the bracket `opening`, valid or not."""
    reply = composed(reply).rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if json_value(reply) is not None or _FENCE.search(reply):
        return unfenced(reply) or None
    if boxed := list(boxes(reply)):
        return re.sub(r"\\left|\\right|\\(?=[{}])", "", boxed[-1].text) or None
    spans = _bracketed(reply)
    wanted = [span for span in spans if span.startswith(opening)] or spans
    if not wanted:
        return None
    return wanted[0] if reply.startswith(wanted[0]) else wanted[-1]


def _bracketed(text: str) -> list[str]:
    """The outermost bracketed parts. A stray bracket or a rival stays attached, which makes them invalid."""
    spans: list[list[int]] = []
    depth = position = 0
    while token := (_TOKEN if depth else _BRACKET).search(text, position):
        position = token.end()
        if token[0] in ("{", "["):
            if not depth and not (spans and _SIDE_BY_SIDE.fullmatch(text, spans[-1][1], token.start())):
                spans.append([token.start(), position])
            depth += 1
        elif token[0] in ("}", "]") and spans:
            depth, spans[-1][1] = max(depth - 1, 0), position
    if depth:
        spans[-1][1] = len(text)
    return [text[start:end] for start, end in spans]


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {composed(key): _comparable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_comparable(each) for each in value]
    if isinstance(value, bool):  # to Python, true equals 1
        return (value,)
    return composed(value) if isinstance(value, str) else value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return value


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
