"""Rotary angles, computed once for each position and then looked up."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

_BLOCK = 64  # always the same positions together, so a value never depends on how far the table has grown


class RotaryTable:
    def __init__(self, compute: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self._compute = compute
        self._tables: dict[Hashable, Tensor] = {}

    def __call__(
        self, hidden: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        table = self._tables.get(layer_type)
        known, needed = 0 if table is None else table.shape[1], int(position_ids.max()) + 1
        if table is None or known < needed:
            kind = () if layer_type is None else (layer_type,)
            blocks = [
                torch.cat(self._compute(hidden, torch.arange(start, start + _BLOCK)[None], *kind))
                for start in range(known, needed, _BLOCK)
            ]
            table = self._tables[layer_type] = torch.cat(blocks if table is None else [table, *blocks], dim=1)
        cos, sin = table[:, position_ids]
        return cos, sin
