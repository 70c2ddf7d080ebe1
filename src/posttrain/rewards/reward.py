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
    parts: dict[str, list[float | None]] = field(default_factory=dict, compare=False)
    """Each function's own scores, before their weights, by its name."""


class Reward(Protocol):
    digest: str
    """Of the functions' names and weights, and of the user's sources that they come from or import."""
    released_digest: str | None
    """The digest that version 0.1.0 stored; None for a reward that it could not have run."""

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int, **state: Any) -> Scores:
        """`state` holds further fields of TRL's `trainer_state`."""

    def close(self) -> None:
        """Let the user's code finish. A later call starts it again."""
