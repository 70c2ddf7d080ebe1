"""Scoring responses: the built-in grader, and users' own TRL-style or verl-style functions."""

from posttrain.rewards.grader import Grade, final_answer
from posttrain.rewards.loading import load_reward
from posttrain.rewards.matching import gold_answer, grade, grade_choice, grade_exact, normalised
from posttrain.rewards.reward import Attempt, Reward, Scores

__all__ = [
    "Attempt",
    "Grade",
    "Reward",
    "Scores",
    "final_answer",
    "gold_answer",
    "grade",
    "grade_choice",
    "grade_exact",
    "load_reward",
    "normalised",
]
