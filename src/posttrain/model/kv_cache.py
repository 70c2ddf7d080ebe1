"""The keys and values of every layer, by slot. The caller decides which sequence owns which slots."""

from collections.abc import Hashable

import torch
from torch import Tensor

from posttrain.kernels import BLOCK, memory, round_up
from posttrain.model.graphs import Graphs


class KVCache:
    def __init__(self, slots: int, *, lasting: bool = True) -> None:
        """A cache that is not `lasting` serves one pass over whole sequences, so all layers share it."""
        self.slots = round_up(slots)
        self.block_table: Tensor | None = None
        """Where each block of a pass's slots is stored, as int32 [blocks]. None if the slots are physical."""
        self.graphs: Graphs | None = None
        """CUDA graphs hold this cache's addresses, so they last only as long as its tensors do."""
        self._lasting = lasting
        self._layers: dict[Hashable, Tensor] = {}

    def of(
        self, layer: Hashable, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Returns a layer's keys and values, [2, KV heads, slots, padded head width]."""
        key = (layer if self._lasting else None, heads, head_dim, dtype)
        if key not in self._layers:
            self._layers[key] = memory.zeros(
                2, heads, self.slots, round_up(head_dim), dtype=dtype, device=device
            )
        return self._layers[key]

    def set_block_table(self, blocks: Tensor, device: torch.device) -> None:
        """Copies the next pass's table to a fixed address, where a CUDA graph will find it."""
        if self.block_table is None:
            self.block_table = torch.zeros(self.slots // BLOCK, dtype=torch.int32, device=device)
        self.block_table[: len(blocks)].copy_(blocks, non_blocking=True)

    def grow(self, slots: int) -> None:
        """Enlarges the cache to `slots`, and keeps what it holds."""
        self.slots, self.block_table, self.graphs = round_up(slots), None, None
        for key, old in self._layers.items():
            _, heads, held, width = old.shape
            self._layers[key] = memory.zeros(2, heads, self.slots, width, dtype=old.dtype, device=old.device)
            self._layers[key][:, :, :held] = old
