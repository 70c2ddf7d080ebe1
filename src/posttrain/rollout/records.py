"""What is asked of the sampler, and what it gives back."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from posttrain.core.errors import UserError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    """These alone decide the distribution. A checkpoint's own generation settings are never applied."""

    n: int
    max_new_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    seed: tuple[int, ...] = (0,)

    def __post_init__(self) -> None:
        rules = {
            "n must be a whole number, 1 or more": _is_count(self.n),
            "max_new_tokens must be a whole number, 1 or more": _is_count(self.max_new_tokens),
            "temperature must be 0, or 0.001 or more": self.temperature == 0
            or 1e-3 <= self.temperature < math.inf,
            "top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "top_k must be None or a whole number, 1 or more": self.top_k is None or _is_count(self.top_k),
            "a stop string must not be empty": all(self.stop),
            "seed must be a whole number, 0 or more": all(_is_count(part + 1) for part in self.seed),
        }
        if broken := [rule for rule, kept in rules.items() if not kept]:
            raise UserError(f"Cannot sample: {'; '.join(broken)}.")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


@dataclass(frozen=True)
class Rollout:
    prompt_ids: list[int]
    token_ids: list[int]
    """Exactly what was drawn, with the token that stopped it. No end token is ever added."""
    logprobs: list[float]
    """Each is a float32, at `temperature` (at 1 if that is 0)."""
    text: str
    """Without special tokens, and up to but not including a stop string."""
    finish_reason: FinishReason
    temperature: float
    entropy: float
    """The mean over its tokens."""
    supports: list[bytes] | None = None
    """With top-k or top-p, the tokens that were allowed at each position."""
