"""Runs users' functions in a process of their own, so that a hang or a crash there cannot stop a run.

A request is an importable function and its arguments. The worker runs requests in order on its main thread,
the only one on which code may set alarms. A function that returns a `Future` is answered when that is done,
and so runs alongside later requests.

Objects that a Python caller gives cannot be moved to another process. They run on a thread of this one.
"""

import itertools
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import psutil

from posttrain.core.errors import UserError
from posttrain.core.interrupts import STDERR
from posttrain.rewards import user_code
from posttrain.rewards.user_code import Address, CallResult, Failure, UserFunction

logger = logging.getLogger(__name__)


class Loaded(Protocol):
    @property
    def address(self) -> Address: ...
    @property
    def imported(self) -> dict[str, str]: ...


T = TypeVar("T")
L = TypeVar("L", bound=Loaded)

SLOW_SECONDS = 15.0
"""A wait that lasts this long is reported, and may be given up."""
LEAST_LOADING_SECONDS = 60.0
MOST_LOSSES = 3
"""A function that hangs or crashes this often in one batch is not tried on the rest of it."""
_EXIT_SECONDS = 5.0
_POLL_SECONDS = 0.2
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    f"from {__name__} import serve; serve(*map(int, sys.argv[1:]))"
)

_is_unwanted: ContextVar[Callable[[], bool]] = ContextVar("is_unwanted", default=lambda: False)


class Lost(Exception):
    """The worker hung or died, and is gone with all that it held. The message continues a sentence."""


class GaveUp(Exception):
    """A slow request was no longer wanted. The worker is gone."""


@contextmanager
def giving_up_when(is_unwanted: Callable[[], bool]) -> Iterator[None]:
    """Within the block, a slow wait raises `GaveUp` as soon as the condition holds."""
    token = _is_unwanted.set(is_unwanted)
    try:
        yield
    finally:
        _is_unwanted.reset(token)


class Worker:
    """Keeps users' functions loaded in a process, and starts it again after a hang or a crash."""

    def __init__(self, timeout: float, in_process: bool = False) -> None:
        self._timeout, self.in_process = timeout, in_process
        self.life = 0
        """How many processes it has started. Each begins with none of the last one's environments."""
        # Every start has the folder, environment and `sys.path` that we have now.
        self._surroundings = Path.cwd(), dict(os.environ), [str(Path(each).absolute()) for each in sys.path]
        self._process: _Process | _Thread | None = None
        self._loaded: list[tuple[Callable[[Address], Loaded], Loaded]] = []
        self._reported: dict[str, float] = {}

    def load(self, address: Address, loader: Callable[[Address], L]) -> L:
        """Runs `loader` in the worker, now and whenever it starts again."""
        function = self._load(self._running(), loader, address)
        for _, other in self._loaded:
            for name, digest in function.imported.items():
                if other.imported.get(name, digest) != digest:
                    raise UserError(
                        f"{other.address.module} and {address.module} each import a different module named "
                        f"{name}, and Python can hold only one. Rename one of them."
                    )
        self._loaded.append((loader, function))
        return function

    def submit(self, function: Callable[..., T | Future[T]], *arguments: object) -> Future[T]:
        """Sends a request without waiting. The caller watches `ending` and the time."""
        return (self._process or self._running()).submit(function, *arguments)

    def ending(self) -> str | None:
        """Returns how the process ended, to continue a sentence, or None while it lives."""
        status = self._process.status() if self._process else None
        return None if status is None else _ending(status)

    def give_up_if_unwanted(self, waited: float) -> None:
        if waited > SLOW_SECONDS and _is_unwanted.get()():
            self.close(gently=False)
            raise GaveUp

    def call_each(self, calls: Sequence[tuple[UserFunction, dict[str, Any]]]) -> list[CallResult]:
        """Makes every call. A hang or a crash fails the call that caused it, and the rest are repeated."""
        replies: dict[int, CallResult] = {}
        losses = Counter[Address]()
        # With the async calls last, the first call without a reply is the one that is running.
        waiting = sorted(range(len(calls)), key=lambda at: calls[at][0].is_async)
        addresses = [function.address for function, _ in calls]
        while waiting := [at for at in waiting if at not in replies]:
            try:
                process = self._running()
            except UserError as error:
                replies |= dict.fromkeys(waiting, CallResult(Failure(str(error))))
                break
            sent = {at: process.submit(user_code.call, addresses[at], calls[at][1]) for at in waiting}
            try:
                for at, request in sent.items():
                    label = f"{addresses[at].name} in {addresses[at].module}"
                    replies[at] = self._wait(process, request, self._timeout, label)
            except Lost as lost:
                culprit = addresses[at]
                replies |= {other: request.result() for other, request in sent.items() if request.done()}
                replies[at] = failed = CallResult(Failure(f"{culprit.name} {lost}"))
                losses[culprit] += 1
                if losses[culprit] == MOST_LOSSES:
                    replies = {other: failed for other in waiting if addresses[other] == culprit} | replies
        return [replies[at] for at in range(len(calls))]

    def close(self, gently: bool = True) -> None:
        """End the process and its children. Done `gently`, it first has a moment to close its files."""
        if self._process and self._finalizer.detach():
            self._process.stop(gently)
        self._process = None
        if self.in_process and gently:
            user_code.forget()

    def _running(self) -> "_Process | _Thread":
        if self._process and self._process.status() is None:
            return self._process
        self.close(gently=False)
        process = self._process = _Thread() if self.in_process else _Process(*self._surroundings)
        self._finalizer = weakref.finalize(self, process.stop, gently=True)
        if self.in_process:  # A new thread finds all that the last one loaded.
            return process
        self.life += 1
        try:
            for loader, known in self._loaded:
                if self._load(process, loader, known.address) != known:
                    raise UserError(f"{known.address.module} has been edited since the command began")
        except UserError:
            self.close(gently=False)
            raise
        return process

    def _load(self, process: "_Process | _Thread", loader: Callable[[Address], L], address: Address) -> L:
        request, seconds = process.submit(loader, address), max(self._timeout, LEAST_LOADING_SECONDS)
        try:
            return self._wait(process, request, seconds, f"{address.module} to load")
        except Lost as lost:
            raise UserError(f"{address.module} failed to load: it {lost}.") from None

    def _wait(self, process: "_Process | _Thread", request: Future[T], seconds: float, name: str) -> T:
        """The request's result, or its error. `name` tells the user what is being waited for."""
        start = time.monotonic()
        try:
            while not futures.wait([request], _POLL_SECONDS).done:
                waited = time.monotonic() - start
                if (status := process.status()) is not None:
                    raise Lost(_ending(status))
                if waited > seconds:
                    raise Lost(f"did not finish within {seconds:g} s (--reward-timeout sets the limit)")
                self.give_up_if_unwanted(waited)
                # Code that is always slow is reported once, and again only when it gets much slower.
                if waited > self._reported.get(name, SLOW_SECONDS):
                    self._reported[name] = 4 * waited
                    logger.warning("Waiting for %s: %.0f s so far, of at most %g.", name, waited, seconds)
        except BaseException:
            self.close(gently=False)
            raise
        return request.result()


class _Process:
    """Our end of one life of the worker. Threads send and receive, so that a stuck worker cannot block us."""

    def __init__(self, folder: Path, environment: dict[str, str], path: list[str]) -> None:
        # Nothing is written to the lifeline. It closes when we end, however that happens.
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        their_lifeline, self._lifeline = os.pipe()
        theirs = [their_requests, their_replies, their_lifeline]
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, *map(str, theirs), json.dumps(path)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=STDERR,
            pass_fds=theirs,
            start_new_session=True,  # The terminal's Ctrl-C is for us.
        )
        for descriptor in theirs:
            os.close(descriptor)
        self._owner, self._numbers = os.getpid(), itertools.count()
        self._unsent: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._unanswered: dict[int, Future[Any]] = {}
        threading.Thread(target=self._send, args=[requests], daemon=True).start()
        threading.Thread(target=self._receive, args=[replies], daemon=True).start()

    def submit(self, function: Callable[..., T | Future[T]], *arguments: object) -> Future[T]:
        number, request = next(self._numbers), pickle.dumps(partial(function, *arguments))
        reply = self._unanswered[number] = Future()
        self._unsent.put((number, request))
        return reply

    def status(self) -> int | None:
        return self.popen.poll()

    def stop(self, gently: bool) -> None:
        if os.getpid() != self._owner:  # A fork of ours leaves the worker to us.
            return
        family = _family(self.popen.pid) if self.popen.poll() is None else []
        self._unsent.put(None)
        try:
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(_EXIT_SECONDS if gently else 0)
        finally:
            _kill(family, group=self.popen.pid)
            self.popen.wait()
            os.close(self._lifeline)

    def _send(self, pipe: int) -> None:
        with Connection(pipe, readable=False) as requests, suppress(OSError):
            for request in iter(self._unsent.get, None):
                requests.send(request)
            requests.send(None)

    def _receive(self, pipe: int) -> None:
        with Connection(pipe, writable=False) as replies, suppress(EOFError, OSError):
            while True:
                number, result, error = replies.recv()
                reply = self._unanswered.pop(number)
                if error:
                    reply.set_exception(error)
                else:
                    reply.set_result(result)


class _Thread:
    """A worker in this process. One that hangs cannot be ended, so it is left behind."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._is_stopped = False
        threading.Thread(target=self._serve, name="user-code", daemon=True).start()

    def submit(self, function: Callable[..., T | Future[T]], *arguments: object) -> Future[T]:
        reply = Future[T]()
        self._requests.put((partial(function, *arguments), reply))
        return reply

    def status(self) -> None:
        """A thread has no exit status."""

    def stop(self, gently: bool) -> None:
        self._is_stopped = True
        self._requests.put(None)
        if not gently:  # It may be the event loop that has hung.
            user_code.event_loop.cache_clear()

    def _serve(self) -> None:
        def forward(reply: Future[Any], done: Future[Any]) -> None:
            if error := done.exception():
                reply.set_exception(error)
            else:
                reply.set_result(done.result())

        while (request := self._requests.get()) and not self._is_stopped:
            _run(request[0]).add_done_callback(partial(forward, request[1]))


def serve(request_pipe: int, reply_pipe: int, lifeline: int) -> None:
    """The worker's main function."""
    requests, replies = Connection(request_pipe, writable=False), Connection(reply_pipe, readable=False)
    for pipe in (requests, replies):
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=pipe.close)
    _leave_guard(lifeline)
    del sys.argv[1:]
    sending = threading.Lock()

    def reply(number: int, done: Future[Any]) -> None:
        error = done.exception()
        with sending:
            replies.send((number, None if error else done.result(), error))

    try:
        for number, request in iter(requests.recv, None):
            _run(partial(_unpickled, request)).add_done_callback(partial(reply, number))
    except EOFError:  # Our parent was killed. Children in other groups are found only while we live.
        _kill(_family(os.getpid())[1:], group=os.getpid())


def _unpickled(request: bytes) -> Any:
    return pickle.loads(request)()


def _run(request: Callable[[], Any]) -> Future[Any]:
    done = Future[Any]()
    try:
        if isinstance(result := request(), Future):
            return result
        done.set_result(result)
    except Exception as error:
        done.set_exception(error)
    return done


def _leave_guard(lifeline: int) -> None:
    """Leave a process that kills the worker when the lifeline closes, as a stuck worker could not itself."""
    worker = os.getpid()
    if middle := os.fork():
        os.waitpid(middle, 0)
        os.close(lifeline)
        return
    try:
        if not os.fork():  # As an orphan, the guard is not among the children that users' code waits for.
            os.read(lifeline, 1)
            _kill(_family(worker), group=worker)
    finally:
        os._exit(0)


def _family(process_id: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        process = psutil.Process(process_id)
        return [process, *process.children(recursive=True)]
    return []


def _kill(processes: list[psutil.Process], group: int) -> None:
    """The list finds children that have left the group, and the group finds those that lost their parent."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _ending(status: int) -> str:
    if status < 0:
        return f"lost its process to signal {-status} ({signal.strsignal(-status)})"
    return f"ended its process, with status {status}"
