"""The one record that every trainer learns from: token ids, and what is known about each of them."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeVar

T = TypeVar("T")

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Example:
    """A prompt and the tokens that follow it. `logprobs`, `mask` and `advantages` have an entry for each."""

    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    logprobs: Sequence[float] | None = None
    """What the sampler gave each token, if it was sampled."""
    _: KW_ONLY
    mask: bytes | None = None
    """1 for a token that is trained, and 0 for one that is only context. None trains them all."""
    advantages: Sequence[float] | None = None
    """How strongly each token is to be made likelier, or less likely if it is negative."""
    cut_tokens: int = 0
    """How many tokens of the row did not fit in the length limit."""

    # Text that was not sampled is scored at temperature 1, over the whole vocabulary.
    temperature = 1.0
    supports = None

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)

    @property
    def trained_tokens(self) -> int:
        return len(self.token_ids) if self.mask is None else self.mask.count(1)

    def trained(self, per_token: Sequence[T]) -> list[T]:
        """Returns the entries of the tokens that are trained."""
        return list(per_token if self.mask is None else itertools.compress(per_token, self.mask))


@dataclass(frozen=True)
class Rollout(Example):
    """An example that the model sampled. Its `mask` is 0 at the tokens that it was given, by a tool."""

    prompt_ids: list[int]
    token_ids: list[int]
    """Exactly what was drawn or given, with the token that stopped it. No end token is ever added."""
    logprobs: list[float] = field()
    """Each is a float32, at `temperature` (at 1 if that is 0). A given token has 0.0."""
    text: str
    """Without special tokens, and up to but not including a stop string in the last turn."""
    finish_reason: FinishReason
    temperature: float = field()
    entropy: float
    """The mean over its drawn tokens."""
    supports: list[bytes] | None = None  # type: ignore[assignment]
    """With top-k or top-p, the tokens that were allowed at each position. A given token's is empty."""
