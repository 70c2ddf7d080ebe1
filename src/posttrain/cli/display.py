"""Shows progress and log messages on standard error: live on a terminal, as plain lines anywhere else."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import Progress, Task, TaskID
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from posttrain.core import progress

SECONDS_BETWEEN_LINES = 1.0
SECONDS_BETWEEN_INNER_LINES = 60.0


def printable(text: str) -> str:
    """Spell out control characters, so that text from a data file cannot drive the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


@contextmanager
def reporting_to(console: Console) -> Iterator[None]:
    """Show the package's tasks and log messages on `console` during the block."""
    logger, handler = logging.getLogger("posttrain"), _ConsoleHandler(console)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a reward file that configures logging would show each message twice
    try:
        with progress.shown_on(
            ProgressBars(console) if console.is_interactive or console.is_jupyter else Lines(console)
        ):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._warned: set[str] = set()  # a source that is read twice gives each of its warnings twice

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
            if record.levelno < logging.WARNING:
                say(self._console, message)
            elif message not in self._warned:
                self._warned.add(message)
                say(self._console, f"warning: {message}", "yellow")
        except Exception:
            self.handleError(record)


def _counts(task: Task) -> str:
    if task.total is None:
        return str(task.completed or "")
    left = task.time_remaining
    return f"{task.completed}/{task.total}" + (f", {timedelta(seconds=left)} left" if left else "")


def _line(task: Task) -> str:
    return "  ".join(filter(None, [task.description, _counts(task), task.fields["status"]]))


class Lines(Progress):
    """Shows progress in a log file: a line a second, or a line a minute for a task within another."""

    def __init__(self, console: Console) -> None:
        super().__init__(console=console, disable=True, speed_estimate_period=math.inf)

    def add_task(self, *args: Any, **kwargs: Any) -> TaskID:
        number = super().add_task(*args, **kwargs)
        task, is_inner = self._tasks[number], len(self._tasks) > 1
        pause = SECONDS_BETWEEN_INNER_LINES if is_inner else SECONDS_BETWEEN_LINES
        task.fields.update(pause=pause, due=self.get_time() + pause, shown=None)
        if not is_inner:
            self._show(task)
        return number

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        if self.get_time() >= self._tasks[task_id].fields["due"]:
            self._show(self._tasks[task_id])

    def remove_task(self, task_id: TaskID) -> None:
        task = self._tasks.pop(task_id)
        if task.fields["shown"] not in (None, task.completed):
            self._show(task)

    def _show(self, task: Task) -> None:
        task.fields.update(due=self.get_time() + task.fields["pause"], shown=task.completed)
        say(self.console, _line(task))


class ProgressBars(Progress):
    """A bar for each running task, with its status below. An outermost task leaves its last line behind."""

    def __init__(self, console: Console) -> None:
        super().__init__(
            console=console, refresh_per_second=2, speed_estimate_period=math.inf, transient=True
        )

    def add_task(self, *args: Any, **kwargs: Any) -> TaskID:
        self.start()
        return super().add_task(*args, **kwargs)

    def remove_task(self, task_id: TaskID) -> None:
        task = self._tasks[task_id]
        super().remove_task(task_id)
        if not self._tasks:
            self.stop()
            say(self.console, _line(task))

    def get_renderables(self) -> Iterator[RenderableType]:
        for depth, task in enumerate(self.tasks):
            row, indent = Table.grid(padding=(0, 2)), "  " * depth
            title = Text(indent + printable(task.description), "bold")
            row.add_row(title, ProgressBar(task.total, task.completed, width=30), Text(_counts(task)))
            yield row
            if status := task.fields["status"]:
                yield Text(f"{indent}  {printable(status)}")
