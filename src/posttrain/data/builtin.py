"""Generates the built-in data: word problems that a 135M model learns in minutes, and general prompts."""

import random
from collections.abc import Sequence
from itertools import cycle
from typing import TypeVar

from posttrain.core.errors import UserError
from posttrain.tables import Row, Split

T = TypeVar("T")

PROMPT_FORMAT = "Question: {question}\nAnswer:"
DEFAULTS = {"stop": ("\n",), "max_new_tokens": 16, "lr": 1e-5}

NO_PROMPT = "(The environment gives the prompt.)"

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
_TOPICS = (
    "volcanoes", "the Roman Empire", "baking bread", "a job interview", "vaccines", "jazz", "inflation",
    "chess", "a trip to Japan", "databases", "black holes", "football", "renting a flat", "dogs", "elections",
    "sleep", "electric cars", "Shakespeare", "a wedding", "farming", "computer security", "the ocean",
    "learning a language", "a small shop", "friendship", "prime numbers", "video games", "copyright",
    "painting", "trains", "climate change", "a hospital", "philosophy", "chemistry", "a school", "taxes",
)  # fmt: skip
_REQUESTS = (
    "Explain {} to a ten-year-old.", "What do experts disagree about, when it comes to {}?",
    "Write a short story that involves {}.", "Write a poem about {}.", "List five facts about {}.",
    "Write an email to a colleague about {}.", "Write a Python function that has to do with {}.",
    "Make up a maths problem about {}, and solve it step by step.", "Describe {} as a JSON object.",
    "I'm worried about {}. What should I do?", "Write a news report on {}.", "Make a table about {}.",
    "Write a dialogue in which two friends argue about {}.", "Summarise the history of {}.",
    "Write a multiple-choice question on {}, and explain its answer.", "Write an SQL query for data on {}.",
    "Write two sentences about {}, and translate them into French and Spanish.",
    "Estimate a number that has to do with {}, and show your reasoning.", "Plan a week's project on {}.",
    "What are the usual mistakes that people make with {}?",
)  # fmt: skip


def read_builtin(source: str, default_split: Split) -> list[Row]:
    name, _, split = source.removeprefix("builtin:").partition(":")
    if name == "episodes":
        count = 100 if default_split == "test" else 1000
        return [Row({"question": NO_PROMPT}, f"{source} row {number + 1}") for number in range(count)]
    if name == "prompts":
        prompts = _shuffled([form.format(topic) for form in _REQUESTS for topic in _TOPICS], random.Random(0))
        own = prompts[:100] if default_split == "test" else prompts[100:]
        return [Row({"prompt": each}, f"{source} row {number}") for number, each in enumerate(own, 1)]
    if name != "arithmetic" or split not in ("", "train", "test"):
        known = "builtin:arithmetic, builtin:arithmetic:train, builtin:arithmetic:test, builtin:prompts"
        raise UserError(f"{source}: no such builtin data set. Choose one of {known}.")
    problems = word_problems("test" if (split or default_split) == "test" else "train")
    return [Row(values, f"{source} row {number}") for number, values in enumerate(problems, 1)]


def word_problems(split: Split) -> list[dict[str, str]]:
    """Every call gives the same rows, half of each operation. No sum is in both splits."""
    operands = range(2, _LARGEST + 1)  # from 2, so that every noun is plural
    additions = cycle(
        _pairs_of_split([(a, b) for a in operands for b in operands if a <= b <= _LARGEST - a], split)
    )
    subtractions = cycle(_pairs_of_split([(a, b) for a in operands for b in operands if a > b], split))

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


def _pairs_of_split(pairs: list[tuple[int, int]], split: str) -> list[tuple[int, int]]:
    pairs = _shuffled(pairs, random.Random(0))
    cut = int(len(pairs) * _TEST_SHARE)
    return pairs[:cut] if split == "test" else pairs[cut:]


def _shuffled(items: Sequence[T], rng: random.Random) -> list[T]:
    # Python promises a stable stream across its versions for `random()` alone, not for `shuffle`.
    return sorted(items, key=lambda _: rng.random())
