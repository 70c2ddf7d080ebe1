"""A rollout succeeds if its last reply gives the right room, and no other."""

import re


def right_room(completions, answer, **kwargs):
    rooms = [set(re.findall(r"\d{3}", messages[-1]["content"])) for messages in completions]
    return [float(given == {str(room)}) for given, room in zip(rooms, answer, strict=True)]


def right_call(completions, answer, **kwargs):
    """Part marks for having looked the right room up, whatever the reply then says."""
    results = [[each["content"] for each in messages if each["role"] == "tool"] for messages in completions]
    return [float(str(room) in seen) for seen, room in zip(results, answer, strict=True)]
