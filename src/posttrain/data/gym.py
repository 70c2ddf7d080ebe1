"""Generates the rows of `gym:TASK`, from the optional package reasoning-gym."""

import tomllib
from collections.abc import Iterator
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from posttrain.core.errors import UserError
from posttrain.tables import Row, Split

DEFAULTS = {"match": "exact"}
"""Most tasks are not sums, and `math` would take a list in any order for the right one."""

_ROWS = {"train": 2000, "test": 200}
_MOST_ROWS = 1_000_000
_SEEDS = {"train": 0, "test": 10 * _MOST_ROWS}
"""A task seeds each row with this plus the row's number, so the splits must lie far apart."""


def read_gym(source: str, split: Split) -> Iterator[Row]:
    """Yields a split's rows. Questions are drawn at random, so those of the test split leave the other."""
    is_test = split == "test"
    held_out = set() if is_test else {row.values["question"] for row in read_gym(source, "test")}
    task = create_task(source, "test" if is_test else "train")
    for number in range(len(task)):
        try:
            entry = task[number]
        except Exception as error:
            raise UserError(f"{source} row {number + 1} cannot be generated: {error}") from None
        if entry["question"] not in held_out:
            yield Row({**entry, "data_source": source}, f"{source} row {number + 1}")


def create_task(source: str, split: Split = "train") -> Any:
    """Returns reasoning-gym's data set for `gym:TASK` or `gym:TASK:NAME=VALUE,NAME=VALUE`."""
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise UserError(f"{source} needs reasoning-gym: pip install 'posttrain[gym]'") from None

    name, _, written = source.removeprefix("gym:").partition(":")
    if name not in DATASETS:
        near = get_close_matches(name, DATASETS)
        known = f"Did you mean {' or '.join(near)}?" if near else f"It has {', '.join(sorted(DATASETS))}."
        raise UserError(f"{source}: reasoning-gym has no such task. {known}")
    try:
        options = tomllib.loads(f"options = {{{written}}}")["options"]
    except (tomllib.TOMLDecodeError, RecursionError):
        raise UserError(f"{source}: write the options as in gym:chain_sum:max_terms=3,size=500.") from None
    allowed = sorted({each.name for each in fields(DATASETS[name][1])} - {"seed"})
    if unknown := options.keys() - {*allowed}:
        raise UserError(f"{source}: the task has no option {min(unknown)}. It has {', '.join(allowed)}.")
    size = options.pop("size", _ROWS["train"])
    if type(size) is not int or not 1 <= size <= _MOST_ROWS:
        raise UserError(f"{source}: size should be from 1 to {_MOST_ROWS:,}.")
    try:
        rows = min(size, _ROWS["test"]) if split == "test" else size
        return create_dataset(name, **options, size=rows, seed=_SEEDS[split])
    except Exception as error:
        raise UserError(f"{source}: reasoning-gym refuses these options: {error}") from None
