"""Decoding passes as CUDA graphs. Replaying one launches a whole model's kernels with no Python."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_LEAST_ROWS = 16


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self._possible = True

    def run(self, key: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """`function` of the inputs, row for row. The result is good until the next call.

        Rows are padded to a power of two by repeating the last, which only stores its own values again.
        """
        count = len(inputs[0])
        rows = max(_LEAST_ROWS, 1 << (count - 1).bit_length())
        padding = torch.arange(rows).clamp(max=count - 1)
        if self._possible and (key, rows) not in self._captured:
            self._capture((key, rows), function, [each[padding].to(self._device) for each in inputs])
        if not self._possible:
            return function(*(each.to(self._device) for each in inputs))
        graph, places, result = self._captured[key, rows]
        for place, each in zip(places, inputs, strict=True):
            place.copy_(each[padding], non_blocking=True)
        graph.replay()
        return result[:count]

    def _capture(self, key: Hashable, function: Callable[..., Tensor], inputs: list[Tensor]) -> None:
        function(*inputs)  # compiles the kernels, and grows whatever is cached
        try:
            with _refusing_to_wait():
                function(*inputs)
        except RuntimeError as error:
            self._possible = False
            logger.warning("This model cannot be decoded by CUDA graphs (%s), so sampling is slower.", error)
            return
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = function(*inputs)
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
