"""A team of several processes, on torch.distributed."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from posttrain.core.errors import UserError
from posttrain.parallel import accelerated
from posttrain.parallel.heartbeat import Heartbeat
from posttrain.parallel.team import Owned, Team

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Long, as one process may rightly sample or save for a long time. The heartbeat notices one that is gone.
_LONGEST_WAIT = timedelta(hours=6)
_SMALL_BYTES = 1 << 18


class _Report(NamedTuple):
    value: Any
    warnings: list[str]
    failure: str | None


class _Parcel(NamedTuple):
    contents: Tensor
    owner: int
    parts: list[Tensor]
    """What the contents were joined from, if anything."""


class Group(Team):
    def __init__(self) -> None:
        try:
            accelerated.start_process_group(_LONGEST_WAIT)
            self._heartbeat = Heartbeat()
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot join the other processes: {str(error).strip().splitlines()[0]}\n"
                "Check the launcher's address and port, and GLOO_SOCKET_IFNAME."
            ) from error
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self._warnings: list[str] = []
        self._working = self._all_have_failed = False

    def gather(self, value: T) -> list[T]:
        return self._report(value, None)

    def reduce(self, tensors: Owned) -> None:
        self._exchange(distributed.reduce, tensors)

    def broadcast(self, tensors: Owned) -> None:
        # As bytes, since neither gloo nor NCCL knows every type that a packed matrix is made of.
        raw = [(each.view(-1).view(torch.uint8), owner) for each, owner in tensors if each.numel()]
        self._exchange(distributed.broadcast, raw)

    def send(self, tensor: Tensor, source: int, target: int) -> Tensor:
        with self._heartbeat.exchanging():
            if self.rank == source != target:
                distributed.send(tensor.cpu().contiguous(), target)
            elif self.rank == target != source:
                distributed.recv(tensor := torch.empty(tensor.shape, dtype=tensor.dtype), source)
        return tensor

    def pass_on(self, warning: str) -> None:
        self._warnings.append(warning)

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._working:  # the command line has begun this command already
            yield
            return
        self._working, self._all_have_failed = True, False
        try:
            with self._heartbeat.watching():
                try:
                    yield
                except UserError as error:
                    if not self._all_have_failed:
                        self._report(None, str(error))
                    raise
                self.meet()
        finally:
            self._working = False

    def _report(self, value: T, failure: str | None) -> list[T]:
        own, self._warnings = _Report(value, self._warnings, failure), []
        reports = [own] * self.size
        with self._heartbeat.exchanging():
            distributed.all_gather_object(reports, own)
        for warning in (each for report in reports if self.leads for each in report.warnings):
            logger.warning("%s", warning)
        for rank, report in enumerate(reports):
            if report.failure is not None:
                self._all_have_failed = True
                self._heartbeat.stand_down()
                raise UserError(f"Process {rank}: {report.failure}" if rank else report.failure)
        return [report.value for report in reports]

    def _exchange(self, collective: Callable[..., Any], tensors: Owned) -> None:
        """Small tensors of one owner travel as one, since each message has its delay."""
        small = defaultdict[tuple[int, torch.dtype, torch.device], list[Tensor]](list)
        parcels = []
        for tensor, owner in tensors:
            if tensor.nbytes >= _SMALL_BYTES:
                parcels.append(_Parcel(tensor, owner, []))
            else:
                small[owner, tensor.dtype, tensor.device].append(tensor.view(-1))
        parcels += [_Parcel(torch.cat(parts), owner, parts) for (owner, *_), parts in small.items()]
        with self._heartbeat.exchanging():
            for work in [collective(each.contents, each.owner, async_op=True) for each in parcels]:
                work.wait()
        for contents, _, parts in parcels:
            if parts:
                torch.split_with_sizes_copy(contents, [len(part) for part in parts], out=parts)
