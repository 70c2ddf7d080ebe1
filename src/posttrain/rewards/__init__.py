"""Scoring responses: the built-in grader, and users' own TRL-style or verl-style functions."""

from posttrain.rewards.grader import Grade, final_answer, grade
from posttrain.rewards.loading import load_reward
from posttrain.rewards.reward import Attempt, Reward, Scores

__all__ = ["Attempt", "Grade", "Reward", "Scores", "final_answer", "grade", "load_reward"]
