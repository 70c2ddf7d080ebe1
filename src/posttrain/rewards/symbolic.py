"""Compares formulas in a worker process.

A formula such as 9^{9^{9^9}} stalls inside one C call, where no signal handler or thread can stop it.
Only a process can be killed, and that works the same from every thread.
"""

import atexit
import json
import os
import selectors
import subprocess
import sys
import threading
from functools import lru_cache
from pathlib import Path

CPU_SECONDS = 3.0  # processor time, so that a busy machine gives the same grades as an idle one
MEMORY_BYTES = 2**30
_WAIT_SECONDS = 60.0  # in case the worker stalls without using the processor
_START_SECONDS = 600.0


class _SymbolicProcess:
    def __init__(self) -> None:
        # Nothing is ever written to the lifeline. The worker dies when our end closes, as it does if we die.
        theirs, self._lifeline = os.pipe()
        script = Path(__file__).with_name("symbolic_worker.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", script, str(theirs), str(CPU_SECONDS), str(MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[theirs],
            start_new_session=True,  # Ctrl-C is for the trainer, which finishes its step first
        )
        os.close(theirs)
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._ready = False

    def compare(self, given: str, gold: str) -> bool | None:
        """The verdict, or None if the worker died or stalled over it."""
        if not self._ready and not self._reply(_START_SECONDS):
            raise RuntimeError("The symbolic grader did not start. Check that math-verify is installed.")
        self._ready = True
        self._requests.write(json.dumps([given, gold]).encode() + b"\n")
        return self._reply(_WAIT_SECONDS)

    def _reply(self, seconds: float) -> bool | None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            line = self._replies.readline() if selector.select(seconds) else b""
        return bool(json.loads(line)) if line else None

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def disconnect(self) -> None:
        self._requests.close()
        self._replies.close()
        os.close(self._lifeline)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.disconnect()


_worker: _SymbolicProcess | None = None
_lock = threading.Lock()


def equivalent(given: str, gold: str) -> bool:
    """Whether two LaTeX answers mean the same. Raises TimeoutError if that cannot be told within limits."""
    verdict = _verdict(given, gold)
    if verdict is None:
        raise TimeoutError
    return verdict


@lru_cache(maxsize=4096)  # the samples of a group often agree, on hopeless answers too
def _verdict(given: str, gold: str) -> bool | None:
    global _worker
    with _lock:
        if _worker and not _worker.is_alive():
            _stop_worker()
        _worker = _worker or _SymbolicProcess()
        verdict = None
        try:
            verdict = _worker.compare(given, gold)
        finally:
            if verdict is None:  # after an interrupt too, or the late reply would answer the next request
                _stop_worker()
        return verdict


def _stop_worker() -> None:
    global _worker
    worker, _worker = _worker, None
    if worker:
        worker.stop()


def _leave_worker_to_parent() -> None:
    global _worker, _lock
    if _worker:
        _worker.disconnect()
    _worker, _lock = None, threading.Lock()


atexit.register(_stop_worker)
os.register_at_fork(after_in_child=_leave_worker_to_parent)
