"""Tables read as examples: problems with gold answers, whole conversations, and responses to grade."""

from posttrain.data.conversations import Conversation, Conversations
from posttrain.data.dataset import Dataset, Tokenized
from posttrain.data.layout import Reading
from posttrain.data.problems import Problem, Problems, ProblemSet, load_problems
from posttrain.data.rejected import Notes, Rejected, UnusableRow
from posttrain.data.responses import Response, load_responses

__all__ = [
    "Conversation",
    "Conversations",
    "Dataset",
    "Notes",
    "Problem",
    "ProblemSet",
    "Problems",
    "Reading",
    "Rejected",
    "Response",
    "Tokenized",
    "UnusableRow",
    "load_problems",
    "load_responses",
]
