"""What the trainer sees of a reward: a batch of attempts in, a score for each out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Attempt:
    """One sampled response, with the data row that it answers."""

    prompt: str | Sequence[Mapping[str, Any]]  # text, or chat messages
    response: str
    token_ids: Sequence[int]
    answer: str | None
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Scores:
    values: list[float | None]  # one for each attempt: finite, or None
    failures: list[str] = field(default_factory=list)  # the reason for each None, in order
    metrics: dict[str, float] = field(default_factory=dict)  # means over the batch


class Reward(Protocol):
    digest: str  # changes when the reward's source does

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int) -> Scores: ...
