"""What a command does to its process: SIGTERM acts as Ctrl-C, and of several only the leader speaks."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

from posttrain.core.errors import UserError
from posttrain.core.streams import STDOUT, stdout_sent_to_stderr
from posttrain.parallel import current_team, in_team, was_launched

_SHARED_COMMANDS = ("rl", "sft", "score", "eval")


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Unwind on SIGTERM, so that half-written files are removed and the terminal gets its cursor back."""
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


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
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)
        raise
