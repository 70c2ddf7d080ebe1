"""Rotary angles, computed once for each position and then looked up."""

from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from posttrain.models.passes import current

_BLOCK = 64  # always the same positions together, so a value never depends on how far the table has grown


class RotaryTable:
    def __init__(self, compute: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self._compute = compute
        self._tables: dict[Hashable, list[Tensor]] = defaultdict(list)
        """Each is at least twice as long as the last, which a CUDA graph may still read."""

    def __call__(
        self, hidden: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        tables, needed = self._tables[layer_type], current().reach
        if (known := tables[-1].shape[1] if tables else 0) < needed:
            kind = () if layer_type is None else (layer_type,)
            block = torch.arange(_BLOCK, device=hidden.device)[None]
            added = [
                torch.cat(self._compute(hidden, block + start, *kind))
                for start in range(known, max(needed, 2 * known), _BLOCK)
            ]
            tables.append(torch.cat([*tables[-1:], *added], dim=1))
        cos, sin = tables[-1][:, position_ids]
        return cos, sin
