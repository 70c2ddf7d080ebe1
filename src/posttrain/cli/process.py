"""What a command does to its process: standard output holds only the result, and SIGTERM acts as Ctrl-C."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

_STDOUT, _STDERR = 1, 2


@contextmanager
def stdout_sent_to_stderr() -> Iterator[None]:
    """Divert what a reward function or a library prints, from Python, native code or a child process."""
    sys.stdout.flush()
    original = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, _STDOUT)
        os.close(original)


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Unwind on SIGTERM, so that half-written files are removed and the terminal gets its cursor back."""
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


def print_result(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:
        # Python would flush the unwritten text again at exit, and complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)
        raise
