"""How far the learner has moved since sampling, and how far it was from the sampler then.

A ratio is given as its logarithm. A correction is a weight with no gradient, and is exactly 1 when sampler
and learner are aligned.
"""

import math

import torch
from torch import Tensor

from posttrain.objectives.responses import Responses


def by_token(responses: Responses) -> Tensor:
    return responses.current - responses.old


def by_response(responses: Responses) -> Tensor:
    return responses.mean(by_token(responses))


def uncorrected(responses: Responses) -> Tensor:
    return torch.ones_like(responses.old)


def truncated(responses: Responses, cap: float = 2.0) -> Tensor:
    return (responses.old - responses.sampled).exp().clamp(max=cap)


def masked(responses: Responses, cap: float = 3.0) -> Tensor:
    weights = (responses.old - responses.sampled).exp()
    return weights.where(weights <= cap, 0)


def clipped_by_response(responses: Responses, cap: float = 2.0) -> Tensor:
    return responses.mean(responses.old - responses.sampled).clamp(-math.log(cap), math.log(cap)).exp()


CORRECTIONS = {"none": uncorrected, "truncated": truncated, "masked": masked, "sequence": clipped_by_response}
