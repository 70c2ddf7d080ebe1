"""Scoring responses: the built-in grader, and users' own TRL-style or verl-style functions."""

from posttrain.rewards.grader import Grade, gold_answer, grade
from posttrain.rewards.matching import normalised
from posttrain.rewards.reward import Reward, Scores, load_reward
from posttrain.rewards.styles import Attempt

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
