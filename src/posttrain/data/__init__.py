"""Tables read as examples: problems to train and evaluate on, and responses to grade."""

from posttrain.data.problems import Problem, ProblemSet, load_problems
from posttrain.data.rejected import Rejected
from posttrain.data.responses import Response, load_responses

__all__ = [
    "Problem",
    "ProblemSet",
    "Rejected",
    "Response",
    "load_problems",
    "load_responses",
]
