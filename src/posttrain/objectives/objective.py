"""Puts the parts together into a loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from posttrain.objectives import mismatch, ratios
from posttrain.objectives.clips import Clip
from posttrain.objectives.responses import Responses, Totals

_LARGEST_LOG_RATIO = 20.0  # keeps a wild token's gradient finite, for clipping to deal with


@dataclass(frozen=True)
class Loss:
    value: Tensor
    below: Tensor
    above: Tensor
    """For each token, whether its ratio lay outside that bound."""


@dataclass(frozen=True)
class Objective:
    advantage: Callable[[Sequence[float | None]], list[float]]
    log_ratio: Callable[[Responses], Tensor]
    clip: Clip
    aggregation: Callable[[Tensor, Totals], Tensor]
    correction: Callable[[Responses], Tensor] = ratios.truncated
    weights_logprob: bool = False
    """CISPO's form: the clipped ratio is a fixed weight on the log-probability, so no token is silenced."""
    kl: float = 0.0

    def loss(self, responses: Responses, totals: Totals) -> Loss:
        advantages = responses.spread(responses.advantages)
        lengths = responses.spread(responses.lengths).to(advantages.dtype)
        ratio = self.log_ratio(responses).clamp(max=_LARGEST_LOG_RATIO).exp()
        low, high = self.clip.bounds(advantages >= 0, lengths)
        held = ratio.clamp(low, high)
        gains = held.detach() * responses.current if self.weights_logprob else held
        losses = -self.correction(responses) * gains * advantages
        if self.kl:
            assert responses.reference is not None
            gap = (responses.reference - responses.current).clamp(max=_LARGEST_LOG_RATIO)
            losses = losses + self.kl * mismatch.divergence(gap)
        return Loss((losses * self.aggregation(lengths, totals)).sum(), ratio < low, ratio > high)
