"""Estimates a sum from a random few of its terms, without bias. The sampled backward pass is built on it.

A few tokens carry most of a gradient, and a few words most of the head's. So a term is kept with a chance in
proportion to its size, capped at 1, and is divided by that chance. No other chances add less variance for as
many terms (Wangni et al., 2018).
"""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm

TOKEN_VARIANCE = 0.07
"""An RL gradient is nearly all sampling noise, so adding this share of it costs little."""
WORD_VARIANCE = 1e-5
"""This is far lower, as it reaches every layer, and keeps under 1% of the vocabulary even so."""


def add_product(
    exact: Callable[[Tensor, Tensor, Tensor], None], left: Tensor, right: Tensor, total: Tensor
) -> None:
    """Estimates `total += left.T @ right`, by giving `exact` some of the rows."""
    rows, factors = _draw(vector_norm(left, dim=1) * vector_norm(right, dim=1), TOKEN_VARIANCE)
    if len(rows):
        exact(left.index_select(0, rows).mul_(factors[:, None]), right.index_select(0, rows), total)


def columns_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the places and values of a few columns, which with zeros elsewhere estimate `gradient`."""
    columns, factors = _draw(gradient.square().sum(0).sqrt_(), WORD_VARIANCE)
    return columns, gradient.index_select(1, columns).mul_(factors)


def chances(sizes: Tensor, added_variance: float) -> Tensor:
    """Returns the lowest chances that add at most this share of the terms' summed squares as variance."""
    # With chances of size / cap, the terms under the cap add cap * sum(size) - sum(size ** 2).
    ranked = sizes.double().sort().values
    squares = ranked.square().cumsum(0)
    cap = ((added_variance * squares[-1] + squares) / ranked.cumsum(0)).min()
    # A term that is not finite is kept, so that the optimiser skips the update.
    return (sizes / cap).nan_to_num_(1).clamp_(max=1).masked_fill_(sizes == 0, 0)


def _draw(sizes: Tensor, added_variance: float) -> tuple[Tensor, Tensor]:
    """Returns the terms to keep, and one over the chance of each.

    The sizes' own bits are the seed, so a resumed run repeats its draws with no state to store.
    """
    on_host = sizes.cpu()
    generator = torch.Generator().manual_seed(zlib.crc32(on_host.numpy().tobytes()))
    each = chances(on_host, added_variance)
    kept = (torch.rand(len(each), generator=generator) < each).nonzero()[:, 0]
    return kept.to(sizes.device), each[kept].reciprocal().to(sizes.device)
