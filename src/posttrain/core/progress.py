"""Lets any layer report progress without knowing who shows it. Silent until a display is installed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol


class Display(Protocol):
    def start(self, task: "Task") -> None: ...

    def update(self, task: "Task") -> None: ...

    def finish(self, task: "Task") -> None: ...


_display: ContextVar[Display | None] = ContextVar("display", default=None)


@dataclass(eq=False)
class Task:
    description: str
    total: int | None
    done: int
    display: Display | None
    status: str = ""

    def advance(self, amount: int = 1, *, status: str | None = None) -> None:
        """Count finished work. A status stays until the next one replaces it."""
        self.done += amount
        if status is not None:
            self.status = status
        if self.display:
            self.display.update(self)


@contextmanager
def task(description: str, *, total: int | None = None, done: int = 0) -> Iterator[Task]:
    """A piece of work, which may hold others. `done` is what an earlier run already finished."""
    current = Task(description, total, done, _display.get())
    if current.display:
        current.display.start(current)
    try:
        yield current
    finally:
        if current.display:
            current.display.finish(current)


@contextmanager
def shown_on(display: Display) -> Iterator[None]:
    """Send the tasks that start inside the block to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
