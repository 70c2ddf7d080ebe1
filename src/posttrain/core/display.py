"""Shows progress and log messages: live on a terminal or in a notebook, and as plain lines anywhere else."""

import html
import importlib
import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from datetime import timedelta
from typing import Any, TypeVar

from rich.console import Console, RenderableType
from rich.progress import Progress, Task, TaskID
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from posttrain.core import progress

SECONDS_BETWEEN_LINES = 1.0
SECONDS_BETWEEN_INNER_LINES = 60.0
SECONDS_BETWEEN_REDRAWS = 0.5

R = TypeVar("R")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a data file cannot drive the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def readable(result: R) -> R:
    """Has a notebook show a command's result as the command line prints it, and not as all of its fields."""
    if is_dataclass(result):
        # A dataclass's own `__repr__` would win over an inherited `_repr_pretty_`, but not over this.
        type(result)._repr_mimebundle_ = _as_cell_value  # type: ignore[attr-defined]
    return result


def _as_cell_value(result: object, include: object = None, exclude: object = None) -> dict[str, str]:
    return {"text/plain": printable(str(result))}


@contextmanager
def in_python() -> Iterator[None]:
    """Shows a Python caller what the command line would, unless the package's logger has been turned down.

    Messages that the caller's own logging takes go there, and are not shown a second time.
    """
    logger, root = logging.getLogger("posttrain"), logging.getLogger()
    is_follower = "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"
    is_quiet = logger.level > logging.INFO or root.manager.disable >= logging.INFO
    if progress.is_shown() or is_follower or is_quiet:
        yield
    elif logger.handlers or not logger.propagate:
        with progress.shown_on(_progress_on(Console(stderr=True))):
            yield
    else:
        with reporting_to(Console(stderr=True), logger.getEffectiveLevel() if root.handlers else math.inf):
            yield


@contextmanager
def reporting_to(console: Console, root_takes_from: float = math.inf) -> Iterator[None]:
    """Shows the package's tasks and log messages on `console` during the block.

    Messages of the level `root_takes_from` and above go to the root logger's handlers instead.
    """
    logger, handler = logging.getLogger("posttrain"), _ConsoleHandler(console, root_takes_from)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a reward file that configures logging would show each message twice
    try:
        with progress.shown_on(_progress_on(console)):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def _progress_on(console: Console) -> Progress:
    if console.is_jupyter:
        return NotebookBars(console)
    return ProgressBars(console) if console.is_interactive else Lines(console)


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console, root_takes_from: float) -> None:
        super().__init__()
        self._console, self._root_takes_from = console, root_takes_from
        self._warned: set[str] = set()  # a source that is read twice gives each of its warnings twice

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
            if record.levelno >= self._root_takes_from:
                logging.getLogger().callHandlers(record)
            elif record.levelno < logging.WARNING:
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
            console=console,
            refresh_per_second=1 / SECONDS_BETWEEN_REDRAWS,
            speed_estimate_period=math.inf,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # what a script prints to a file or a pipe must get there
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


class NotebookBars(Progress):
    """One output for each outermost task, which is redrawn in place. rich's own would need ipywidgets."""

    def __init__(self, console: Console) -> None:
        super().__init__(console=console, disable=True, speed_estimate_period=math.inf)
        self._output: Any = None
        self._due = 0.0

    def add_task(self, *args: Any, **kwargs: Any) -> TaskID:
        number = super().add_task(*args, **kwargs)
        if len(self._tasks) == 1:
            show = importlib.import_module("IPython.display").display
            self._output = show(self._bundle(), raw=True, display_id=True)
        else:
            self._redraw_if_due()
        return number

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        self._redraw_if_due()

    def remove_task(self, task_id: TaskID) -> None:
        task = self._tasks.pop(task_id)
        if not self._tasks:
            self._output.update({"text/plain": printable(_line(task))}, raw=True)

    def _redraw_if_due(self) -> None:
        """A notebook's server drops the output of a kernel that sends too many messages."""
        if self.get_time() >= self._due:
            self._due = self.get_time() + SECONDS_BETWEEN_REDRAWS
            self._output.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        lines = [printable(_line(task)) for task in self.tasks]
        bars = [
            "<progress>" if task.total is None else f'<progress value="{task.completed}" max="{task.total}">'
            for task in self.tasks
        ]
        rows = (
            f"<div>{bar}</progress> {html.escape(line)}</div>" for bar, line in zip(bars, lines, strict=True)
        )
        return {"text/plain": "\n".join(lines), "text/html": "".join(rows)}
