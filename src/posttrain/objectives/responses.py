"""What an objective is given."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Responses:
    """Log-probabilities of a few responses' tokens, end to end."""

    current: Tensor
    """Under the learner now, with gradients."""
    old: Tensor
    """Under the learner at the sampling weights."""
    sampled: Tensor
    """Under the sampler. When the two are aligned, this is `old`."""
    lengths: Tensor
    advantages: Tensor
    """One for each response."""
    reference: Tensor | None = None
    """Under the starting model."""

    def spread(self, per_response: Tensor) -> Tensor:
        """Each response's value, at each of its tokens."""
        return per_response.repeat_interleave(self.lengths)

    def mean(self, per_token: Tensor) -> Tensor:
        """Each response's mean, at each of its tokens."""
        return self.spread(torch.stack([part.mean() for part in per_token.split(self.lengths.tolist())]))


@dataclass(frozen=True)
class Totals:
    """Of the whole minibatch, so that its loss is the same however it is split, and whatever is skipped."""

    responses: int
    tokens: int
    length_limit: int
