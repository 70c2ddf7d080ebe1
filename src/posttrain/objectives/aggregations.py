"""Each token's weight in the loss, from the length of its response."""

import torch
from torch import Tensor

from posttrain.objectives.responses import Totals


def mean_of_responses(lengths: Tensor, totals: Totals) -> Tensor:
    return 1 / (lengths * totals.responses)


def mean_of_tokens(lengths: Tensor, totals: Totals) -> Tensor:
    return torch.full_like(lengths, 1 / totals.tokens)


def over_length_limit(lengths: Tensor, totals: Totals) -> Tensor:
    return torch.full_like(lengths, 1 / (totals.responses * totals.length_limit))
