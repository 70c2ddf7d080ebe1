"""The RL objectives. Each is a choice of four parts, and `OBJECTIVES`, at the end, lists them.

For a token t with advantage A, the loss is

    loss_t = -weight_t * correction_t * clip(ratio_t) * A_t

The ratio compares the learner now with the learner at the sampling weights, so it is 1 in a step's first
update. The correction compares the learner with the sampler, so it is 1 whenever the two are aligned.
Every tensor here is [tokens]: the trained tokens of a few responses, end to end.

To add an objective, add a line to `OBJECTIVES`, and any new part that it needs. `--objective` then offers it.
`--help` reads this module, so it imports torch only for type checking.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean, stdev
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from torch import Tensor

    from posttrain.train.settings import ObjectiveSettings

_LARGEST_LOG_RATIO = 20.0  # This keeps a wild token's gradient finite, for clipping to deal with.


@dataclass(frozen=True)
class Responses:
    """What an objective is given. The first three fields and `reference` are log-probabilities."""

    current: Tensor
    """Under the learner now, with gradients."""
    old: Tensor
    """Under the learner at the sampling weights."""
    sampled: Tensor
    """Under the sampler. When the two are aligned, this is `old`."""
    lengths: Tensor
    """[responses]: how many of the tokens belong to each."""
    advantages: Tensor
    reference: Tensor | None = None
    """Under the starting model."""

    def spread(self, per_response: Tensor) -> Tensor:
        """Repeats each response's value at each of its tokens."""
        return per_response.repeat_interleave(self.lengths)

    def mean(self, per_token: Tensor) -> Tensor:
        """Returns each response's mean, at each of its tokens."""
        import torch

        return self.spread(torch.stack([part.mean() for part in per_token.split(self.lengths.tolist())]))


@dataclass(frozen=True)
class Totals:
    """Counts over the whole minibatch, so that its loss is the same however it is split or skipped."""

    responses: int
    tokens: int
    length_limit: int


# Advantages, from one group's rewards. A reward of None takes no part, and its advantage is 0.


def centred(rewards: Sequence[float | None]) -> list[float]:
    """A = r - mean(r). `statistics.mean` is exact, so equal rewards give exactly 0."""
    known = [reward for reward in rewards if reward is not None]
    centre = mean(known) if known else 0.0
    return [0.0 if reward is None else reward - centre for reward in rewards]


def normalized(rewards: Sequence[float | None]) -> list[float]:
    """A = (r - mean(r)) / std(r)."""
    known = [reward for reward in rewards if reward is not None]
    deviation = stdev(known) if len(known) > 1 else 0.0
    return [advantage / (deviation + 1e-6) for advantage in centred(rewards)]


def length_penalty(length: int, limit: int, share: float) -> float:
    """DAPO's addition to the reward, which falls from 0 to -1 over the last `share` of the length limit."""
    return min(0.0, (limit * (1 - share) - length) / (limit * share)) if share else 0.0


# Ratios, as their logarithms.


def by_token(responses: Responses) -> Tensor:
    """ratio_t = p_now(t) / p_old(t)."""
    return responses.current - responses.old


def by_response(responses: Responses) -> Tensor:
    """Every token gets the geometric mean of its response's ratios."""
    return responses.mean(by_token(responses))


# Clips. Past a bound, the ratio is held there and gives no gradient.


class Clip:
    """Leaves the ratio unbounded. A subclass names the settings that adjust it in `flags`."""

    flags: ClassVar[tuple[str, ...]] = ()

    def configured(self, settings: ObjectiveSettings) -> Self:
        return self

    def bounds(self, positive: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's lowest and highest ratio, by its advantage's sign and response's length."""
        return _filled(lengths, 0), _filled(lengths, math.inf)


@dataclass(frozen=True)
class Ppo(Clip):
    """Bounds a ratio only on the side that the advantage pushes it to. `dual` caps the other side too."""

    low: float
    high: float
    dual: float = math.inf
    flags = ("clip_low", "clip_high", "dual_clip")

    def configured(self, settings: ObjectiveSettings) -> Self:
        given = {"low": settings.clip_low, "high": settings.clip_high, "dual": settings.dual_clip}
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    def bounds(self, positive: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        one = _filled(lengths, 1)
        return (one - self.low).where(~positive, 0), (one + self.high).where(positive, self.dual)


@dataclass(frozen=True)
class Cap(Clip):
    highest: float

    def bounds(self, positive: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return _filled(lengths, 0), _filled(lengths, self.highest)


@dataclass(frozen=True)
class Band(Clip):
    """TBPO's clip: a ceiling for a response with a positive advantage, and both sides for a negative one.

    The published widths bound a mean over thousands of tokens, which we take to be 2,048. When `scaled`, a
    shorter response may change its whole probability by as much as one of those could, and the band also
    takes in two standard deviations of rounding noise.
    """

    high: float = 4e-4
    negative_low: float = 3e-4
    negative_high: float = 7e-4
    scaled: bool = True
    noise: float = 0.0
    """The standard deviation of one token's log-ratio when only the roundings change."""
    flags = ("band",)

    def configured(self, settings: ObjectiveSettings) -> Self:
        return replace(self, scaled=settings.band == "scaled")

    def bounds(self, positive: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        one = _filled(lengths, 1)
        low = (one - self.negative_low).where(~positive, 0)
        high = (one + self.high).where(positive, 1 + self.negative_high)
        if not self.scaled:
            return low, high
        power, slack = (2048 / lengths).clamp(min=1), (2 * self.noise / lengths.sqrt()).exp()
        return low**power / slack, high**power * slack


# Each token's weight in the loss, from the length of its response.


def mean_of_responses(lengths: Tensor, totals: Totals) -> Tensor:
    return 1 / (lengths * totals.responses)


def mean_of_tokens(lengths: Tensor, totals: Totals) -> Tensor:
    return _filled(lengths, 1 / totals.tokens)


def over_length_limit(lengths: Tensor, totals: Totals) -> Tensor:
    return _filled(lengths, 1 / (totals.responses * totals.length_limit))


# Corrections: importance weights p_old / p_sampled, with no gradient, for a learner that is not aligned.


def uncorrected(responses: Responses) -> Tensor:
    return _filled(responses.old, 1)


def truncated(responses: Responses, cap: float = 2.0) -> Tensor:
    return (responses.old - responses.sampled).exp().clamp(max=cap)


def masked(responses: Responses, cap: float = 3.0) -> Tensor:
    weights = (responses.old - responses.sampled).exp()
    return weights.where(weights <= cap, 0)


def clipped_by_response(responses: Responses, cap: float = 2.0) -> Tensor:
    return responses.mean(responses.old - responses.sampled).clamp(-math.log(cap), math.log(cap)).exp()


CORRECTIONS = {"none": uncorrected, "truncated": truncated, "masked": masked, "sequence": clipped_by_response}


def divergence(log_ratios: Tensor) -> Tensor:
    """Returns ρ - 1 - log ρ, whose mean estimates a KL divergence and is never negative."""
    return log_ratios.expm1() - log_ratios


def _filled(like: Tensor, value: float) -> Tensor:
    return like.new_full(like.shape, value)


@dataclass(frozen=True)
class ClippedLoss:
    value: Tensor
    """A scalar."""
    below: Tensor
    above: Tensor
    """These two say whether each token's ratio lay outside that bound."""


@dataclass(frozen=True)
class Objective:
    advantage: Callable[[Sequence[float | None]], list[float]]
    log_ratio: Callable[[Responses], Tensor]
    clip: Clip
    aggregation: Callable[[Tensor, Totals], Tensor]
    correction: Callable[[Responses], Tensor] = truncated
    weights_logprob: bool = False
    """CISPO's form: the clipped ratio is a fixed weight on the log-probability, so no token is silenced."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for the settings of `rl` that the user leaves alone."""
    kl: float = 0.0

    def configured(self, settings: ObjectiveSettings) -> Self:
        correction = CORRECTIONS.get(settings.correction, self.correction)
        return replace(self, clip=self.clip.configured(settings), correction=correction, kl=settings.kl)

    def loss(self, responses: Responses, totals: Totals) -> ClippedLoss:
        advantages = responses.advantages
        lengths = responses.spread(responses.lengths).to(advantages.dtype)
        ratio = self.log_ratio(responses).clamp(max=_LARGEST_LOG_RATIO).exp()
        low, high = self.clip.bounds(advantages >= 0, lengths)
        held = ratio.clamp(low, high)
        gains = held.detach() * responses.current if self.weights_logprob else held
        losses = -self.correction(responses) * gains * advantages
        if self.kl:
            assert responses.reference is not None
            gap = (responses.reference - responses.current).clamp(max=_LARGEST_LOG_RATIO)
            losses = losses + self.kl * divergence(gap)
        return ClippedLoss((losses * self.aggregation(lengths, totals)).sum(), ratio < low, ratio > high)


OBJECTIVES = {
    # Trust-band policy optimisation, from the QaRL paper.
    "tbpo": Objective(normalized, by_response, Band(), mean_of_responses, clipped_by_response),
    # Shao et al., 2024, "DeepSeekMath".
    "grpo": Objective(normalized, by_token, Ppo(0.2, 0.2), mean_of_responses),
    # Liu et al., 2025, "Understanding R1-Zero-Like Training".
    "dr-grpo": Objective(centred, by_token, Ppo(0.2, 0.2), over_length_limit),
    # Yu et al., 2025, "DAPO".
    "dapo": Objective(
        normalized, by_token, Ppo(0.2, 0.28), mean_of_tokens, defaults={"redraws": 3, "length_penalty": 0.2}
    ),
    # Zheng et al., 2025, "Group Sequence Policy Optimization".
    "gspo": Objective(normalized, by_response, Ppo(3e-4, 4e-4), mean_of_responses),
    # MiniMax, 2025, "MiniMax-M1".
    "cispo": Objective(normalized, by_token, Cap(5.0), mean_of_tokens, weights_logprob=True),
}
