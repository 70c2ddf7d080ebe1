"""The costly results of a forward pass, kept so that a later pass can replay them.

Products and attention are kept. Norms, activations and sums are cheap, and are worked out again from them.
Sampler and learner compute the same numbers, so the learner can go backward from the sampler's cache and
never run its own forward pass.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from posttrain.kernels import Backend, memory


class ColumnLayout(NamedTuple):
    """The columns of the activation cache that hold one operation's result."""

    width: int
    exact: bool
    """Whether they stay in fp32 under every scheme, as a router's logits must."""


class ActivationCache:
    """Holds one row for each token, with all its results side by side. Unwritten rows cost nothing."""

    def __init__(
        self, backend: Backend, layout: Mapping[Hashable, ColumnLayout], rows: int, exact: bool
    ) -> None:
        self.rows = rows
        self._backend = backend
        self._layout = {key: each._replace(exact=exact or each.exact) for key, each in layout.items()}
        words = [width if in_fp32 else backend.kept_words(width) for width, in_fp32 in self._layout.values()]
        # The extra row takes whatever is written to row -1.
        storage = memory.zeros(rows + 1, sum(words), dtype=torch.int32, device=backend.device)
        self._columns = dict(zip(layout, storage.split(words, dim=1), strict=True))

    def write(self, key: Hashable, rows: Tensor, values: Tensor) -> None:
        if self._layout[key].exact:
            self._columns[key].view(torch.float32).index_put_((rows,), values.float())
        else:
            self._backend.keep(values, rows, self._columns[key])

    def read(self, key: Hashable, rows: Tensor) -> Tensor:
        column = self._layout[key]
        if column.exact:
            return self._columns[key].view(torch.float32).index_select(0, rows)
        return self._backend.recall(self._columns[key], rows, column.width)


class ActivationAccess(Protocol):
    """Decides where each costly result of a pass comes from. `key` names the operation."""

    def through(self, key: Hashable, compute: Callable[[], Tensor], exact: bool) -> Tensor: ...


class Recording:
    def __init__(self, activation_cache: ActivationCache, rows: Tensor) -> None:
        """`rows` holds each token's row of the cache, or -1 for one that is not kept."""
        # On a GPU, leaving those out would mean waiting to learn how many there are.
        self._tokens = (rows >= 0).nonzero()[:, 0] if rows.is_cpu and rows.min() < 0 else None
        self._cache = activation_cache
        self._rows = rows if self._tokens is None else rows[self._tokens]

    def through(self, key: Hashable, compute: Callable[[], Tensor], exact: bool) -> Tensor:
        values = compute()
        self._cache.write(key, self._rows, values if self._tokens is None else values[self._tokens])
        return values


@dataclass(frozen=True)
class Replaying:
    """Reads each result from `rows` of the cache, in place of computing it."""

    activation_cache: ActivationCache
    rows: Tensor

    def through(self, key: Hashable, compute: Callable[[], Tensor], exact: bool) -> Tensor:
        return self.activation_cache.read(key, self.rows)


@dataclass(frozen=True)
class LayoutProbe:
    """Notes the width of each result during a trial pass, which gives the layout of a model's cache."""

    layout: dict[Hashable, ColumnLayout] = field(default_factory=dict)
    repeated: list[Hashable] = field(default_factory=list)

    def through(self, key: Hashable, compute: Callable[[], Tensor], exact: bool) -> Tensor:
        values = compute()
        if key in self.layout:
            self.repeated.append(key)
        self.layout[key] = ColumnLayout(values.shape[1], exact)
        return values
