"""Lets any layer report progress without knowing who shows it. Silent until a display is installed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from rich.progress import Progress, TaskID

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@dataclass(eq=False)
class ProgressTask:
    done: int
    shown_as: tuple[Progress, TaskID] | None = None
    status: str = ""

    def advance(self, amount: int = 1, *, status: str | None = None) -> None:
        """Count finished work. A status stays until the next one replaces it."""
        self.done += amount
        if status is not None:
            self.status = status
        if self.shown_as:
            display, number = self.shown_as
            display.update(number, completed=self.done, status=self.status)


@contextmanager
def task(description: str, *, total: int | None = None, done: int = 0) -> Iterator[ProgressTask]:
    """A piece of work, which may hold others. `done` is what an earlier run already finished."""
    if (display := _display.get()) is None:
        yield ProgressTask(done)
        return
    number = display.add_task(description, total=total, completed=done, status="")
    try:
        display.advance(number, 0)  # starts the clock, so that the first step already gives the time left
        yield ProgressTask(done, (display, number))
    finally:
        display.remove_task(number)


def is_shown() -> bool:
    return _display.get() is not None


@contextmanager
def shown_on(display: Progress) -> Iterator[None]:
    """Send the tasks that start inside the block to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
