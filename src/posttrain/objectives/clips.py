"""The bounds on a ratio. Past one, the ratio is held there and gives no gradient."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

PUBLISHED_LENGTH = 2048
"""The length of response that we take TBPO's published band to be meant for."""
NOISE_DEVIATIONS = 2


class Clip(Protocol):
    def bounds(self, positive: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest ratio for each token, by its advantage's sign and its response's length."""


@dataclass(frozen=True)
class Ppo:
    """Bounds a ratio only on the side that the advantage pushes it to. `dual` caps the other side too."""

    low: float
    high: float
    dual: float = math.inf

    def bounds(self, positive: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(lengths)
        return (one - self.low).where(~positive, 0), (one + self.high).where(positive, self.dual)


@dataclass(frozen=True)
class Cap:
    highest: float

    def bounds(self, positive: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(lengths), torch.full_like(lengths, self.highest)


@dataclass(frozen=True)
class Band:
    """TBPO's: a ceiling for a response with a positive advantage, and both sides for a negative one.

    The published widths bound a mean over thousands of tokens. When `scaled`, a shorter response may change
    its whole probability by as much as those could, and the band also takes in the noise of rounding.
    """

    high: float = 4e-4
    negative_low: float = 3e-4
    negative_high: float = 7e-4
    scaled: bool = True
    noise: float = 0.0
    """The deviation of one token's log-ratio when only the roundings change."""

    def bounds(self, positive: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(lengths)
        low, high = (
            (one - self.negative_low).where(~positive, 0),
            (one + self.high).where(positive, 1 + self.negative_high),
        )
        if not self.scaled:
            return low, high
        power, slack = (
            (PUBLISHED_LENGTH / lengths).clamp(min=1),
            (NOISE_DEVIATIONS * self.noise / lengths.sqrt()).exp(),
        )
        return low**power / slack, high**power * slack
