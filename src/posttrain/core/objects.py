"""Lets a Python caller give an object, such as rows or a function, where the command line takes a name.

Settings stay plain values that a run folder can store. The object is replaced in them by a name that begins
with `python:`, and is held here for as long as the command runs.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from posttrain.core.errors import UserError

PREFIX = "python:"
_TAKE_OBJECTS = ("data", "eval_data", "benchmark", "model", "reward", "tools", "environment")

_held: ContextVar[Mapping[str, object]] = ContextVar("held")


@contextmanager
def holding(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the settings with a name in place of each object. `named` finds the objects within the block."""
    held = dict(_held.get({}))

    def name_of(value: object, setting: str) -> object:
        if value is None or isinstance(value, str | os.PathLike | int | float):
            return value
        # A list of rows is one object, and any other list is several.
        if isinstance(value, list | tuple) and not any(isinstance(each, Mapping) for each in value[:1]):
            return [name_of(each, setting) for each in value]
        stem = PREFIX + (getattr(value, "__name__", setting) if callable(value) else setting)
        name = next(n for n in (stem, *(f"{stem}-{at + 2}" for at in range(len(held)))) if n not in held)
        held[name] = value
        return name

    plain = {key: name_of(value, key) if key in _TAKE_OBJECTS else value for key, value in settings.items()}
    token = _held.set(held)
    try:
        yield plain
    finally:
        _held.reset(token)


def is_object(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def named(name: str) -> Any:
    if name not in (held := _held.get({})):
        raise UserError(
            f"{name} stands for an object that was given in Python, so the command line cannot have it. "
            "Make the same call in Python again, or give a file in its place."
        )
    return held[name]
