"""What the ops inside a model need to know about the pass that is running."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor

from posttrain.kernels import Backend
from posttrain.models.cache import KVCache
from posttrain.models.tape import Deck
from posttrain.quant import Scheme

_running: ContextVar["Pass"] = ContextVar("pass")
current = _running.get


@dataclass(frozen=True)
class Pass:
    backend: Backend
    scheme: Scheme
    deck: Deck | None = None
    backward_deck: Deck | None = None
    """Replays this pass when its gradients are wanted."""
    places: Tensor | None = None
    cache: KVCache | None = None
    reach: int = 1
    """Above every position, and known without asking the device."""

    def costly(self, key: Hashable, compute: Callable[[], Tensor], exact: bool = False) -> Tensor:
        return compute() if self.deck is None else self.deck.through(key, compute, exact)

    def cache_of(self, layer: Hashable, key_width: int, head_width: int) -> tuple[Tensor, Tensor | None]:
        """Returns the layer's keys and values, and the block table, as `Backend.attend` takes them."""
        assert self.cache is not None
        stored = self.cache.of(
            layer, key_width // head_width, head_width, self.scheme.cache_dtype, self.backend.device
        )
        return stored, self.cache.block_table

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)
