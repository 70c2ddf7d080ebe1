"""What a command does to its process: signals act as Ctrl-C, and of several only the leader speaks."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from types import FrameType
from typing import Any, TextIO, cast

from rich.console import Console

from posttrain.core.errors import UserError
from posttrain.core.interrupts import hang_ups
from posttrain.core.streams import STDOUT, stdout_sent_to_stderr
from posttrain.parallel import current_team, in_team, was_launched

_SHARED_COMMANDS = ("rl", "sft", "score", "eval")


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Unwind on SIGTERM or SIGHUP, so that half-written files are removed and the cursor comes back."""

    def hang_up(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # both the shell and the system may send it
        raise KeyboardInterrupt

    handlers = {signal.SIGTERM: signal.default_int_handler, **dict.fromkeys(hang_ups(), hang_up)}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    messages = _Messages(sys.stderr)
    try:
        with redirect_stderr(cast(TextIO, messages)):
            yield
    finally:
        messages.probe()
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Messages:
    """Standard error. Once its terminal or its reader has gone, messages are dropped and the work goes on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    def probe(self) -> None:
        """A terminal that has gone refuses even an empty write. The command's last words then cannot fail."""
        with self._dropping(), suppress(io.UnsupportedOperation):
            os.write(self._stream.fileno(), b"")

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            _silence(self._stream.fileno())


def _silence(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def among_peers(command: str, console: Console) -> Iterator[None]:
    """Under a launcher, join the other processes first, so that even a typo is reported once."""
    if not was_launched():
        yield
        return
    with ExitStack() as stack:
        with stdout_sent_to_stderr():  # gloo announces its connections
            team = stack.enter_context(in_team())
        if not team.leads:
            console.quiet = True
            logging.getLogger("posttrain").addHandler(handler := _ToLeader(logging.WARNING))
            stack.callback(logging.getLogger("posttrain").removeHandler, handler)
        if command not in _SHARED_COMMANDS:
            raise UserError(f"`{command}` runs in one process. Start it without a launcher.")
        yield


class _ToLeader(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        current_team().pass_on(record.getMessage())


def print_result(text: str) -> None:
    if not current_team().leads:
        return
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:
        # Python would flush the unwritten text again at exit, and complain a second time.
        _silence(STDOUT)
        raise
