"""Controls how the process meets the outside: the signals that stop it, and its standard output."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from types import FrameType

logger = logging.getLogger(__name__)


PARENT_VARIABLE = "POSTTRAIN_PARENT_PID"


def die_with_parent() -> None:
    """A job that a sweep started must not outlive it, or it would hold its folder against the next."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if (parent := os.environ.pop(PARENT_VARIABLE, "")).isdigit():
        threading.Thread(target=watch, args=(int(parent),), daemon=True).start()


def hang_ups() -> list[signal.Signals]:
    """SIGHUP, which a closed terminal sends, unless it is ignored as under nohup. Windows has none."""
    return [signal.SIGHUP] if os.name != "nt" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []


@dataclass
class Interrupt:
    requested: bool = False


@contextmanager
def deferred_interrupt(*, launched: bool = False) -> Iterator[Interrupt]:
    """Lets a loop finish its step and save before it obeys Ctrl-C, SIGTERM or SIGHUP.

    The first signal only sets `requested`, and the loop should then save and raise KeyboardInterrupt. A
    second signal raises it at once. SIGHUP never counts as a second, since both the shell and the system may
    send it. Nor does SIGTERM in a `launched` process, which gets it from both the scheduler and the launcher.
    """
    interrupt = Interrupt()
    repeated = [*hang_ups(), *([signal.SIGTERM] if launched else [])]

    def defer(number: int, frame: FrameType | None) -> None:
        if interrupt.requested and number in repeated:
            return
        if interrupt.requested:
            raise KeyboardInterrupt
        interrupt.requested = True
        logger.warning("Interrupted: will save and stop after this step. Interrupt again to stop at once.")

    on_main_thread = threading.current_thread() is threading.main_thread()  # no other may handle signals
    numbers = (signal.SIGINT, signal.SIGTERM, *hang_ups()) if on_main_thread else ()
    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield interrupt
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: not set by Python


STDOUT, STDERR = 1, 2


@contextmanager
def stdout_sent_to_stderr() -> Iterator[None]:
    """Divert what a reward function or a library prints, from Python, native code or a child process."""
    sys.stdout.flush()
    original = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, STDOUT)
        os.close(original)
