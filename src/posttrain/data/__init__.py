"""Reads the rows of a table as problems with gold answers, conversations, or responses to grade.

Start at `layout.py`, which both `Problems` and `Conversations` use to take a row apart.
"""

from posttrain.data.conversations import Conversation, Conversations
from posttrain.data.dataset import Dataset, Tokenized
from posttrain.data.example import Example, Rollout
from posttrain.data.layout import Reading
from posttrain.data.problems import Problem, Problems, ProblemSet, Response, load_problems, load_responses
from posttrain.data.rejected import Notes, Rejected, UnusableRow

__all__ = [
    "Conversation",
    "Conversations",
    "Dataset",
    "Example",
    "Notes",
    "Problem",
    "ProblemSet",
    "Problems",
    "Reading",
    "Rejected",
    "Response",
    "Rollout",
    "Tokenized",
    "UnusableRow",
    "load_problems",
    "load_responses",
]
