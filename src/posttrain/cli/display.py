"""Shows progress and log messages on standard error: live on a terminal, as plain lines anywhere else."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from posttrain.core import progress
from posttrain.core.progress import Task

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
        with progress.shown_on(LiveDisplay(console) if console.is_interactive else LineDisplay(console)):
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


@dataclass
class _Pace:
    """Times a task from where this process took it up, so that resumed work does not count as speed."""

    task: Task
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self.started = self.advanced = self.shown = self.clock()
        self.done_at_start = self.done_when_shown = self.task.done

    def counts(self) -> str:
        task = self.task
        if task.total is None:
            return str(task.done or "")
        new, left = task.done - self.done_at_start, task.total - task.done
        if new <= 0 or left <= 0:
            return f"{task.done}/{task.total}"
        seconds = round((self.advanced - self.started) / new * left)
        return f"{task.done}/{task.total}, {timedelta(seconds=seconds)} left"

    def line(self) -> str:
        return "  ".join(filter(None, [self.task.description, self.counts(), self.task.status]))


class LineDisplay:
    """A line for each advance, but at most one a second, or one a minute for an inner task."""

    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console = console
        self._clock = clock
        self._paces: dict[Task, _Pace] = {}

    def start(self, task: Task) -> None:
        self._paces[task] = _Pace(task, self._clock)
        if len(self._paces) == 1:
            self._show(self._paces[task])

    def update(self, task: Task) -> None:
        pace = self._paces[task]
        pace.advanced = self._clock()
        outermost = task is next(iter(self._paces))
        if pace.advanced - pace.shown >= (
            SECONDS_BETWEEN_LINES if outermost else SECONDS_BETWEEN_INNER_LINES
        ):
            self._show(pace)

    def finish(self, task: Task) -> None:
        pace = self._paces.pop(task)
        was_shown = not self._paces or pace.done_when_shown != pace.done_at_start
        if was_shown and pace.done_when_shown != task.done:
            self._show(pace)

    def _show(self, pace: _Pace) -> None:
        pace.shown, pace.done_when_shown = self._clock(), pace.task.done
        say(self._console, pace.line())


class LiveDisplay:
    """A bar for each running task, with its status below. An outermost task leaves its last line behind."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._paces: dict[Task, _Pace] = {}
        self._live = Live(console=console, get_renderable=self._render, refresh_per_second=2, transient=True)

    def start(self, task: Task) -> None:
        self._paces[task] = _Pace(task, time.monotonic)
        self._live.start()
        self._live.refresh()

    def update(self, task: Task) -> None:
        self._paces[task].advanced = time.monotonic()

    def finish(self, task: Task) -> None:
        pace = self._paces.pop(task)
        if not self._paces:
            self._live.stop()
            say(self._console, pace.line())

    def _render(self) -> RenderableType:
        parts: list[RenderableType] = []
        for depth, pace in enumerate(list(self._paces.values())):  # a copy: rich draws from its own thread
            task, indent = pace.task, "  " * depth
            row = Table.grid(padding=(0, 2))
            title = Text(indent + printable(task.description), "bold")
            row.add_row(title, ProgressBar(task.total, task.done, width=30), Text(pace.counts()))
            parts.append(row)
            if task.status:
                parts.append(Text(f"{indent}  {printable(task.status)}"))
        return Group(*parts)
