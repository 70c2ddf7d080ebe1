"""Writes customers' messages and their orders: a few to fine-tune on, more for RL, and some to test."""

import json
import random
from pathlib import Path

ITEMS = ["lamp", "chair", "kettle", "pillow", "mirror", "basket", "candle", "blanket", "clock", "plate"]
CITIES = ["Oslo", "Lima", "Cairo", "Porto", "Osaka", "Perth", "Lagos", "Quito", "Turin", "Leeds", "Pune"]
AMOUNTS = {
    "two": 2,
    "a pair of": 2,
    "three": 3,
    "4": 4,
    "five": 5,
    "half a dozen": 6,
    "a dozen": 12,
    "20": 20,
}
HURRY = {"I need them today.": True, "Please hurry!": True, "It can't wait.": True}
HURRY |= {"No rush.": False, "It is not urgent.": False, "Next month is fine.": False}
MESSAGES = [
    "Please send {amount} {item}s to {city}. {hurry}",
    "I have moved from {other_city} to {city}, and want {amount} {item}s. {hurry}",
    "The {other_item} you sent is lovely. Now I'd like {amount} {item}s in {city}. {hurry}",
    "Ship to {city}, not {other_city}: {amount} {item}s. {hurry}",
    "Not {other_item}s, sorry, but {amount} {item}s, for our {city} office. {hurry}",
]

chance, rows = random.Random(0), {}
while len(rows) < 916:
    (item, other_item), (city, other_city) = chance.sample(ITEMS, 2), chance.sample(CITIES, 2)
    amount, hurry = chance.choice([*AMOUNTS]), chance.choice([*HURRY])
    message = chance.choice(MESSAGES).format_map(vars())
    order = {"item": item, "quantity": AMOUNTS[amount], "city": city, "urgent": HURRY[hurry]}
    rows[message] = json.dumps({"prompt": message, "completion": json.dumps(order)}) + "\n"

lines = list(rows.values())
for name, part in {"test": lines[:100], "few": lines[100:116], "train": lines[116:]}.items():
    Path(f"{name}.jsonl").write_text("".join(part))
