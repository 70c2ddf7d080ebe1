"""Lets a Python caller give an object, such as rows or a function, where the command line takes a name.

Settings stay plain values that a run folder can store. The object is replaced in them by a name that begins
with `python:`, and is held here for as long as the command runs.
"""

import gc
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from posttrain.core.errors import UserError

PREFIX = "python:"
_TABLES = ("data", "eval_data", "benchmark", "file", "target")
_TAKE_OBJECTS = (*_TABLES, "model", "teacher", "reward", "tools", "environment")

T = TypeVar("T")

_held: ContextVar[Mapping[str, object]] = ContextVar("held")
_made: ContextVar[dict[str, Any]] = ContextVar("made")


@contextmanager
def holding(settings: Mapping[str, Any], repeatable: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """Yields the settings with a name in place of each object. `named` finds the objects within the block.

    Only a `repeatable` setting takes a list of tables. A `tokenizer` is no setting, and goes with `model`.
    """
    held = dict(_held.get({}))

    def name_of(value: object, setting: str, *, may_be_several: bool) -> object:
        if value is None or isinstance(value, str | os.PathLike | int | float):
            return value
        if isinstance(value, list | tuple) and may_be_several and not (value and _is_row(value[0])):
            return [name_of(each, setting, may_be_several=False) for each in value]
        stem = PREFIX + (getattr(value, "__name__", setting) if callable(value) else setting)
        name = next(n for n in (stem, *(f"{stem}-{at + 2}" for at in range(len(held)))) if n not in held)
        held[name] = value
        return name

    plain = dict(settings)
    for key in (key for key in settings if key in _TAKE_OBJECTS):
        takes_several = key in repeatable or key not in (*_TABLES, "model", "teacher")
        if key == "data" and isinstance(plain[key], list) and not plain[key]:
            takes_several = False  # it is a table with no rows, since a command needs some data
        plain[key] = name_of(plain[key], key, may_be_several=takes_several)
    if (tokenizer := plain.pop("tokenizer", None)) is not None:
        if not is_object(plain.get("model")):
            raise UserError("`tokenizer` goes with a loaded `model`. A model that is named brings its own.")
        held[f"{plain['model']}'s tokenizer"] = tokenizer
    held_token, made_token = _held.set(held), _made.set({})
    try:
        yield plain
    finally:
        has_made = bool(_made.get())
        _held.reset(held_token)
        _made.reset(made_token)
        if has_made:
            gc.collect()  # a trainer refers to itself, and would keep a model's temporary files in place


def _is_row(value: object) -> bool:
    """A `DatasetDict` is a mapping too, but of tables."""
    return isinstance(value, Mapping) and not hasattr(value, "column_names")


def is_object(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def named(name: str) -> Any:
    if name not in (held := _held.get({})):
        raise UserError(
            f"{name} stands for an object that was given in Python, so the command line cannot have it. "
            "Make the same call in Python again, or give a file in its place."
        )
    return held[name]


def tokenizer_of(model: str) -> Any:
    """Returns the tokenizer that was given with this model, or None."""
    return _held.get({}).get(f"{model}'s tokenizer")


def made_from(name: str, make: Callable[[Any], T]) -> T:
    """Returns `make(named(name))`, which is computed once in a command and then held until that ends."""
    value, made = named(name), _made.get()
    if name not in made:
        made[name] = make(value)
    return made[name]
