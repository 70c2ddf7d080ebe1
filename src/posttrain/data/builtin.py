"""Data sets that need no file: `builtin:NAME`, `builtin:NAME:train` and `builtin:NAME:test`.

Generated one-step word problems, easy enough for a 135M model to learn in minutes.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Literal, TypeVar

from posttrain.core.errors import UserError


@dataclass(frozen=True)
class Builtin:
    generate: Callable[[Literal["train", "test"]], list[dict[str, str]]]
    prompt_format: str
    defaults: Mapping[str, object]


def find_builtin(
    source: str, default_split: Literal["train", "test"]
) -> tuple[Builtin, Literal["train", "test"]] | None:
    """The builtin and split that `source` names, or None for any other kind of source."""
    if not source.startswith("builtin:"):
        return None
    name, _, split = source.removeprefix("builtin:").partition(":")
    if name not in _BUILTINS or split not in ("", "train", "test"):
        known = ", ".join(f"builtin:{n}, builtin:{n}:train, builtin:{n}:test" for n in _BUILTINS)
        raise UserError(f"{source}: no such builtin data set. Choose one of {known}.")
    return _BUILTINS[name], "test" if (split or default_split) == "test" else "train"


T = TypeVar("T")

_LARGEST = 24
_ROWS = {"train": 4000, "test": 300}
_TEST_SHARE = 0.25

_NAMES = (
    "Aisha", "Ben", "Carlos", "Dana", "Elena", "Finn", "Grace", "Hugo", "Iris", "Jack", "Kim", "Leo",
    "Maya", "Noah", "Olivia", "Priya", "Rosa", "Sam", "Tom", "Uma", "Victor", "Wendy", "Yuki", "Zoe",
)  # fmt: skip
_THINGS = (
    "apples", "balloons", "beads", "books", "buttons", "candles", "cards", "coins", "cookies", "crayons",
    "eggs", "flowers", "marbles", "oranges", "pencils", "ribbons", "shells", "stamps", "stickers", "toys",
)  # fmt: skip
_ADDITIONS = (
    "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
    "{name} has {a} {things}. {friend} gives {name} {b} more. How many {things} does {name} have now?",
    "{name} has {a} {things} and {friend} has {b} {things}. How many {things} do they have together?",
    "There are {a} {things} in a box. {name} puts in {b} more. How many {things} are in the box now?",
    "{name} found {a} {things} on Monday and {b} on Tuesday. How many {things} did {name} find in all?",
    "{name} sold {a} {things} in the morning and {b} in the evening. How many {things} were sold in total?",
)
_SUBTRACTIONS = (
    "{name} has {a} {things} and loses {b} of them. How many {things} does {name} have left?",
    "{name} has {a} {things} and gives {b} to {friend}. How many {things} does {name} have now?",
    "{name} has {a} {things} and {friend} has {b}. How many more {things} does {name} have than {friend}?",
    "There are {a} {things} in a box. {name} takes out {b}. How many {things} are still in the box?",
    "{name} had {a} {things} and sold {b} of them. How many {things} are left?",
    "{name} bought {a} {things} and gave away {b}. How many {things} did {name} keep?",
)


def word_problems(split: Literal["train", "test"]) -> list[dict[str, str]]:
    """The same rows on every call, half additions and half subtractions. No sum is in both splits."""
    operands = range(2, _LARGEST + 1)  # from 2, so that every noun is plural
    additions = cycle(_share([(a, b) for a in operands for b in operands if a <= b <= _LARGEST - a], split))
    subtractions = cycle(_share([(a, b) for a in operands for b in operands if a > b], split))

    rng = random.Random(split)
    answers: dict[str, int] = {}
    while len(answers) < _ROWS[split]:
        if len(answers) % 2:
            a, b = next(subtractions)
            phrasings, answer = _SUBTRACTIONS, a - b
        else:
            a, b = _shuffled(next(additions), rng)
            phrasings, answer = _ADDITIONS, a + b
        name, friend, *_ = _shuffled(_NAMES, rng)
        things, phrasing = _shuffled(_THINGS, rng)[0], _shuffled(phrasings, rng)[0]
        answers[phrasing.format(name=name, friend=friend, things=things, a=a, b=b)] = answer
    return [{"question": question, "answer": str(answer)} for question, answer in answers.items()]


def _share(pairs: list[tuple[int, int]], split: str) -> list[tuple[int, int]]:
    pairs = _shuffled(pairs, random.Random(0))
    cut = int(len(pairs) * _TEST_SHARE)
    return pairs[:cut] if split == "test" else pairs[cut:]


def _shuffled(items: Sequence[T], rng: random.Random) -> list[T]:
    # Python promises a stable stream across its versions for `random()` alone, not for `shuffle`.
    return sorted(items, key=lambda _: rng.random())


_BUILTINS = {
    "arithmetic": Builtin(
        word_problems, "Question: {question}\nAnswer:", {"stop": ("\n",), "max_new_tokens": 16, "lr": 1e-5}
    ),
}
