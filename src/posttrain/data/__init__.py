"""Tables read as examples: problems with gold answers, whole conversations, and responses to grade."""

from posttrain.data.conversations import Conversation, Conversations
from posttrain.data.layout import Reading
from posttrain.data.problems import Problem, ProblemSet, load_problems
from posttrain.data.rejected import Rejected, UnusableRow
from posttrain.data.responses import Response, load_responses

__all__ = [
    "Conversation",
    "Conversations",
    "Problem",
    "ProblemSet",
    "Reading",
    "Rejected",
    "Response",
    "UnusableRow",
    "load_problems",
    "load_responses",
]
