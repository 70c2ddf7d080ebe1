"""What lasts from one decoding pass to the next: the KV cache, and the CUDA graphs captured over it."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from posttrain.kernels import BLOCK, memory, round_up

logger = logging.getLogger(__name__)


class KVCache:
    """The keys and values of every layer, by slot. The caller decides which sequence owns which slots."""

    def __init__(self, slots: int, states: int = 0, *, lasting: bool = True) -> None:
        """A cache that is not `lasting` serves one pass over whole sequences, so all layers share it."""
        self.slots = round_up(slots)
        self.states = states
        """For how many prompts and responses it holds the state of each layer that carries one."""
        self.block_table: Tensor | None = None
        """Where each block of a pass's slots is stored, as int32 [blocks]. None if the slots are physical."""
        self.graphs: Graphs | None = None
        """CUDA graphs hold this cache's addresses, so they last only as long as its tensors do."""
        self._lasting = lasting
        self._layers: dict[Hashable, Tensor] = {}
        self._states: dict[Hashable, Tensor] = {}

    def of(
        self, layer: Hashable, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Returns a layer's keys and values, [2, KV heads, slots, padded head_dim]."""
        key = (layer if self._lasting else None, heads, head_dim, dtype)
        if key not in self._layers:
            self._layers[key] = memory.zeros(
                2, heads, self.slots, round_up(head_dim), dtype=dtype, device=device
            )
        return self._layers[key]

    def states_of(self, layer: Hashable, size: int, device: torch.device) -> Tensor:
        """Returns a layer's states, [states, size]."""
        states = self._states.get(layer)
        if states is None:
            states = memory.zeros(self.states, size, device=device)
            if self._lasting:
                self._states[layer] = states
        return states

    def grow_states(self, count: int) -> None:
        self.states, self.graphs = count, None
        for layer, old in self._states.items():
            self._states[layer] = memory.zeros(count, old.shape[1], device=old.device)
            self._states[layer][: len(old)] = old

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


_LEAST_ROWS, _ROWS_APART = 16, 128
Inputs = Mapping[str, Tensor]


class Graphs:
    """Decoding passes as CUDA graphs. Replaying one launches a whole model's kernels with no Python."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Inputs, Tensor]] = {}
        self._possible = True

    def run(
        self, key: Hashable, function: Callable[[Inputs], Tensor], inputs: Inputs, trial: Inputs
    ) -> Tensor:
        """Returns `function(inputs)`, which is valid until the next call. The inputs have equally many rows.

        The rows are padded to one of a few sizes by repeating the last, which only stores its own keys again.
        A capture first runs the function on `trial`, so that must change nothing that `inputs` will not.
        """
        [count] = {*map(len, inputs.values())}
        rows = min(max(_LEAST_ROWS, 1 << (count - 1).bit_length()), round_up(count, _ROWS_APART))
        padding = torch.arange(rows).clamp(max=count - 1)
        if self._possible and (key, rows) not in self._captured:
            self._capture(
                (key, rows), function, {n: each[padding].to(self._device) for n, each in trial.items()}
            )
        if not self._possible:
            return function({name: each.to(self._device) for name, each in inputs.items()})
        graph, static_inputs, result = self._captured[key, rows]
        for name, each in inputs.items():
            static_inputs[name].copy_(each[padding], non_blocking=True)
        graph.replay()
        return result[:count]

    def _capture(self, key: Hashable, function: Callable[[Inputs], Tensor], inputs: Inputs) -> None:
        function(inputs)  # compiles the kernels, and grows whatever is cached
        try:
            with _refusing_to_wait():
                function(inputs)
        except RuntimeError as error:
            self._possible = False
            logger.warning("This model cannot be decoded by CUDA graphs (%s), so sampling is slower.", error)
            return
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = function(inputs)
        self._captured[key] = graph, inputs, result


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Waiting for the card is an error here, as it is in a capture, where it would be a fatal one."""
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
