"""Scores responses with the built-in grader (`grader.py`) or with users' own functions (`reward.py`)."""

from posttrain.rewards.grader import Grade, gold_answer, grade
from posttrain.rewards.matching import normalised
from posttrain.rewards.reward import Attempt, Reward, Scores, load_reward

__all__ = [
    "Attempt",
    "Grade",
    "Reward",
    "Scores",
    "gold_answer",
    "grade",
    "load_reward",
    "normalised",
]
