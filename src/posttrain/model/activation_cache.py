"""The costly results of a forward pass, kept so that a later pass can replay them.

Products and attention are kept. Norms, activations and sums are cheap, and are worked out again from them.
Sampler and learner compute the same numbers, so the learner can go backward over the sampler's tape and
never run its own forward pass.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from posttrain.kernels import Backend, memory


class ColumnLayout(NamedTuple):
    """One operation's columns of a tape."""

    width: int
    exact: bool
    """Kept in fp32 whatever the scheme, as a router's logits must be."""


class ActivationCache:
    """One row for each token. Memory is taken only as rows are written."""

    def __init__(
        self, backend: Backend, layout: Mapping[Hashable, ColumnLayout], rows: int, exact: bool
    ) -> None:
        self.rows = rows
        self._backend = backend
        self._layout = {
            key: ColumnLayout(column.width, exact or column.exact) for key, column in layout.items()
        }
        words = [
            each.width if each.exact else backend.kept_words(each.width) for each in self._layout.values()
        ]
        # What is written to row -1 is lost in a spare one.
        columns = memory.zeros(rows + 1, sum(words), dtype=torch.int32, device=backend.device).split(
            words, dim=1
        )
        self._columns = dict(zip(layout, columns, strict=True))

    def write(self, key: Hashable, rows: Tensor, values: Tensor) -> None:
        if self._layout[key].exact:
            self._columns[key].view(torch.float32).index_put_((rows,), values)
        else:
            self._backend.keep(values, rows, self._columns[key])

    def read(self, key: Hashable, rows: Tensor) -> Tensor:
        column = self._layout[key]
        if column.exact:
            return self._columns[key].view(torch.float32).index_select(0, rows)
        return self._backend.recall(self._columns[key], rows, column.width)


class ActivationAccess(Protocol):
    """What a pass does with each costly result."""

    def through(self, key: Hashable, compute: Callable[[], Tensor], exact: bool) -> Tensor: ...


class Recording:
    def __init__(self, activation_cache: ActivationCache, rows: Tensor) -> None:
        """`rows` holds each token's row of the tape, or -1 for one that is not kept."""
        # On a GPU, leaving those out would mean waiting to learn how many there are.
        self._tokens = (rows >= 0).nonzero()[:, 0] if rows.is_cpu and rows.min() < 0 else None
        self._activation_cache, self._rows = (
            activation_cache,
            rows if self._tokens is None else rows[self._tokens],
        )

    def through(self, key: Hashable, compute: Callable[[], Tensor], exact: bool) -> Tensor:
        values = compute()
        self._activation_cache.write(
            key, self._rows, values if self._tokens is None else values[self._tokens]
        )
        return values


@dataclass(frozen=True)
class Replaying:
    activation_cache: ActivationCache
    rows: Tensor

    def through(self, key: Hashable, compute: Callable[[], Tensor], exact: bool) -> Tensor:
        return self.activation_cache.read(key, self.rows)


@dataclass(frozen=True)
class LayoutProbe:
    """Finds the tracks that a model's tape needs."""

    layout: dict[Hashable, ColumnLayout] = field(default_factory=dict)
    repeated: list[Hashable] = field(default_factory=list)

    def through(self, key: Hashable, compute: Callable[[], Tensor], exact: bool) -> Tensor:
        values = compute()
        if key in self.layout:
            self.repeated.append(key)
        self.layout[key] = ColumnLayout(values.shape[1], exact)
        return values
