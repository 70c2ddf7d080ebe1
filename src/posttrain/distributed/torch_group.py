"""A group of several processes on torch.distributed, with a heartbeat that notices when one has gone."""

import atexit
import logging
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, distributed

from posttrain.core.errors import UserError
from posttrain.distributed import Owned, ProcessGroup, accelerated

logger = logging.getLogger(__name__)


T = TypeVar("T")

# Long, as one process may rightly sample or save for a long time. The heartbeat notices one that is gone.
_LONGEST_WAIT = timedelta(hours=6)
_SMALL_BYTES = 1 << 18


class _Report(NamedTuple):
    value: Any
    warnings: list[str]
    failure: str | None


class _Bucket(NamedTuple):
    contents: Tensor
    owner: int
    parts: list[Tensor]
    """The small tensors that were concatenated into `contents`. It is empty for a large tensor."""


class TorchGroup(ProcessGroup):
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
                self.barrier()
        finally:
            self._working = False

    def _report(self, value: T, failure: str | None) -> list[T]:
        own, self._warnings = _Report(value, self._warnings, failure), []
        reports = [own] * self.size
        with self._heartbeat.exchanging():
            distributed.all_gather_object(reports, own)
        for warning in (each for report in reports if self.is_rank_zero for each in report.warnings):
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
        buckets = []
        for tensor, owner in tensors:
            if tensor.nbytes >= _SMALL_BYTES:
                buckets.append(_Bucket(tensor, owner, []))
            else:
                small[owner, tensor.dtype, tensor.device].append(tensor.view(-1))
        buckets += [_Bucket(torch.cat(parts), owner, parts) for (owner, *_), parts in small.items()]
        with self._heartbeat.exchanging():
            for work in [collective(each.contents, each.owner, async_op=True) for each in buckets]:
                work.wait()
        for contents, _, parts in buckets:
            if parts:
                torch.split_with_sizes_copy(contents, [len(part) for part in parts], out=parts)


BEAT_SECONDS = 1.0
SILENCE = timedelta(minutes=2)
"""A machine that loses power or its network closes no connection, so it counts as gone after this long."""

_GRACE_BEATS = 3  # in which to finish, when all are ending for the same reason
_FAILED, _INTERRUPTED = 1, 130


class Heartbeat:
    """A thread that ends this process soon after another has gone, whatever this one is waiting for.

    The process ends without cleaning up, which run folders are built to survive.
    """

    def __init__(self) -> None:
        self._group = distributed.new_group(backend="gloo", timeout=SILENCE)
        self._in_command, self._status = False, _FAILED
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._in_command = True
        try:
            yield
        except KeyboardInterrupt:
            self._status = _INTERRUPTED
            raise
        finally:
            self.stand_down()

    def stand_down(self) -> None:
        """This process is ending of its own accord, and may take its time."""
        self._in_command = False

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            time.sleep(_GRACE_BEATS * BEAT_SECONDS)  # if a process has gone, the next beat says so plainly
            raise

    def _beat(self) -> None:
        beats_alone = 0
        while True:
            leaving = self._leaving.wait(BEAT_SECONDS)
            state = torch.tensor([not leaving, self._status if leaving else 0])
            try:
                distributed.all_reduce(state, distributed.ReduceOp.MAX, self._group)
            except RuntimeError:
                if self._leaving.is_set():
                    return
                _abandon("was killed, or cannot be reached", _FAILED)
            any_stays, status_of_leaver = state.tolist()
            if not any_stays:
                return
            beats_alone = beats_alone + 1 if status_of_leaver and self._in_command else 0
            if beats_alone > _GRACE_BEATS:
                what_happened = "was interrupted" if status_of_leaver == _INTERRUPTED else "failed"
                _abandon(what_happened, status_of_leaver)

    def _leave(self) -> None:
        """Waits for the others, since a launcher kills all once one exits, perhaps before rank 0 says why."""
        self._leaving.set()
        self._thread.join()
        distributed.destroy_process_group()
        # Only this ends the group's threads. One that frees a tensor while Python shuts down aborts it.
        del self._group


def _abandon(what_happened: str, status: int) -> NoReturn:
    message = f"Another process {what_happened}, so process {distributed.get_rank()} stops too."
    print(f"error: {message} Run the same command to resume.", file=sys.stderr, flush=True)
    os._exit(status)
