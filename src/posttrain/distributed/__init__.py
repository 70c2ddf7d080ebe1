"""Runs one command in several processes, which together are a process group.

A lone process is a group of one and takes the same path, so callers need no second case. Nothing here imports
torch until a launcher has started several processes.
"""

import heapq
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from posttrain.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


T = TypeVar("T")
R = TypeVar("R")

RANK_ZERO = 0
Owned = Sequence[tuple["Tensor", int]]
"""Tensors, each with the rank of its owner."""


class ProcessGroup:
    """A group of one process. `TorchGroup` overrides the exchanges for a group of several.

    Every process must make the same exchanges in the same order. One that has met a UserError tells the
    others at their next `gather`, where they raise it too. So wherever a process may have failed, a `gather`
    must come before any tensor is exchanged.
    """

    rank, size = RANK_ZERO, 1
    on_this_machine = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == RANK_ZERO

    def gather(self, value: T) -> list[T]:
        """Returns every process's value, in order of rank."""
        return [value]

    def reduce(self, tensors: Owned) -> None:
        """Add every copy of each tensor to its owner's. The others' are left undefined."""

    def broadcast(self, tensors: Owned) -> None:
        """Overwrite every copy of each tensor with its owner's."""

    def send(self, tensor: "Tensor", source: int, target: int) -> "Tensor":
        """On `target`, returns the `tensor` of `source`. Every other process gets its own back."""
        return tensor

    def pass_on(self, warning: str) -> None:
        """Has rank 0 log this warning at the next `gather`."""

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wraps a command, so that it succeeds on every process or fails on all of them."""
        yield

    def barrier(self) -> None:
        self.gather(None)

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def on_rank_zero(self, action: Callable[[], R]) -> R:
        return cast(R, self.gather(action() if self.is_rank_zero else None)[RANK_ZERO])

    @contextmanager
    def delegate(self, resource: Callable[[], AbstractContextManager[T]]) -> Iterator["RankZeroResource[T]"]:
        """Opens a resource, such as a run folder, on rank 0 alone."""
        with ExitStack() as stack:
            held = stack.enter_context(resource()) if self.is_rank_zero else None
            self.barrier()
            yield RankZeroResource(self, held)
        self.barrier()  # closing it may be slow, or fail

    def partition(self, costs: Sequence[int], loads: Sequence[int] = ()) -> list[int]:
        """Returns a rank for each cost, so as to even out the work on top of the ranks' existing `loads`."""
        queue = sorted(zip(loads or [0] * self.size, range(self.size), strict=True))
        ranks = [RANK_ZERO] * len(costs)
        for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
            load, ranks[at] = queue[0]
            heapq.heapreplace(queue, (load + costs[at], ranks[at]))
        return ranks

    def share(self, items: Sequence[T], ranks: Sequence[int]) -> list[T]:
        """Returns the items that `ranks` assigns to this process."""
        return [item for item, rank in zip(items, ranks, strict=True) if rank == self.rank]

    def merge(self, own: Sequence[R], ranks: Sequence[int]) -> list[R]:
        """Undoes `share`: gathers every process's results, in the order of the original items."""
        parts = [iter(part) for part in self.gather(own)]
        return [next(parts[rank]) for rank in ranks]

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raises unless all processes agree on `facts`. Machines may hold different files under one name."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            if names := [name for name in {**first, **theirs} if first.get(name) != theirs.get(name)]:
                raise UserError(
                    f"Processes {RANK_ZERO} and {rank} differ in {', '.join(names)}. "
                    "Give every machine the same command and the same files."
                )


@dataclass(frozen=True)
class RankZeroResource(Generic[T]):
    """Something that only rank 0 holds, and uses on behalf of all."""

    group: ProcessGroup
    held: T | None

    def do(self, action: Callable[[T], R]) -> R:
        return self.group.on_rank_zero(lambda: action(cast(T, self.held)))


_group = ProcessGroup()


def current_group() -> ProcessGroup:
    return _group


@contextmanager
def in_process_group() -> Iterator[ProcessGroup]:
    """Run a command with whichever processes `torchrun` or `accelerate launch` started beside this one."""
    global _group  # as torch.distributed's own group is: it is made once, and lasts until the process ends
    if _group.size == 1 and was_launched():
        from posttrain.distributed.torch_group import TorchGroup

        _group = TorchGroup()
    with _group.working():
        yield _group


def was_launched() -> bool:
    # A cluster may set the size for a whole container. Only a launcher sets the local rank.
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
