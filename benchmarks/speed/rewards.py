"""Reward functions in TRL's form, which `posttrain rl --reward` also takes."""

from typing import Any

from posttrain.rewards.grader import grade


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [float(grade(text, gold).correct) for text, gold in zip(texts, answer, strict=True)]


def never_equal(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Grades as usual, then breaks every tie, so that no group can be skipped."""
    rewards = correct(completions, answer)
    return [reward + place / len(rewards) for place, reward in enumerate(rewards)]
