"""Writes train.jsonl and test.jsonl: questions that take two calls, the second using the first's result."""

import json
import random
from pathlib import Path

from tools import NAMES, colleagues, room_of

QUESTIONS = [
    "Which room is {name}'s {role} in?",
    "I need to find the {role} of {name}. What is their room number?",
    "Where does {name}'s {role} sit? Give the room.",
]

chance = random.Random(0)
people = chance.sample(NAMES, len(NAMES))
for split, names in {"test": people[:50], "train": people[50:]}.items():
    rows = [
        {
            "question": chance.choice(QUESTIONS).format(name=name, role=role),
            "answer": room_of(colleagues(name)[role]),
        }
        for name in names
        for role in ("manager", "mentor")
    ]
    chance.shuffle(rows)
    Path(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
