"""Keys and values, by slot. Who owns which slots is the caller's business."""

from collections.abc import Hashable

import torch

from posttrain.kernels import memory, round_up
from posttrain.models.graphs import Graphs


class Cache:
    def __init__(self, slots: int, *, lasting: bool = True) -> None:
        """A cache that is not `lasting` serves one pass over whole sequences, so all layers share it."""
        self.slots = round_up(slots)
        self.graphs: Graphs | None = None
        """They hold this cache's addresses, so they live and die with it."""
        self._lasting = lasting
        self._layers: dict[Hashable, torch.Tensor] = {}

    def of(
        self, layer: Hashable, heads: int, head_width: int, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        key = (layer if self._lasting else None, heads, head_width, dtype)
        if key not in self._layers:
            self._layers[key] = memory.zeros(
                2, heads, self.slots, round_up(head_width), dtype=dtype, device=device
            )
        return self._layers[key]
