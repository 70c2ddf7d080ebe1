"""Scoring responses: the built-in grader, and users' own TRL-style or verl-style functions."""

from posttrain.rewards.gold import gold_answer
from posttrain.rewards.grader import Grade, grade
from posttrain.rewards.loading import load_reward
from posttrain.rewards.reward import Attempt, Reward, Scores
from posttrain.rewards.words import normalised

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
