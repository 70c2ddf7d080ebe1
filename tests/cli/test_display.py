import io

from rich.console import Console

from posttrain.cli.display import Lines, reporting_to
from posttrain.core import progress


def lines_of(work):
    """The lines that `work(advance)` prints, where `advance(task, seconds)` also moves the clock."""
    now, file = [0.0], io.StringIO()

    def advance(task, seconds):
        now[0] += seconds
        task.advance()

    with progress.shown_on(Lines(Console(file=file, get_time=lambda: now[0]))):
        work(advance)
    return file.getvalue().splitlines()


def test_a_slow_task_gets_a_line_a_step_and_time_left_ignores_resumed_work():
    def work(advance):
        with progress.task("Training", total=10, done=7) as task:
            for _ in range(3):
                with progress.task("Sampling", total=1) as quick:
                    advance(quick, 0)
                advance(task, 45)

    assert lines_of(work) == [
        "Training  7/10",
        "Training  8/10, 0:01:30 left",
        "Training  9/10, 0:00:45 left",
        "Training  10/10",
    ]


def test_a_fast_task_gets_a_line_a_second_and_its_last():
    def work(advance):
        with progress.task("Grading") as task:
            for _ in range(300):
                advance(task, 1 / 128)

    assert lines_of(work) == ["Grading", "Grading  128", "Grading  256", "Grading  300"]


def test_a_terminal_gets_nested_bars_and_its_cursor_back():
    file = io.StringIO()
    console = Console(file=file, force_terminal=True, width=80, _environ={"TERM": "xterm"})
    with reporting_to(console), progress.task("Training", total=4) as task:
        task.advance(2, status="reward [/bold]")
        with progress.task("Evaluating"):
            pass
    shown = file.getvalue()
    assert all(part in shown for part in ("━", "2/4", "left", "reward [/bold]", "Evaluating"))
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


def test_a_slow_inner_task_gets_a_line_a_minute_and_its_last():
    def work(advance):
        with progress.task("Training"), progress.task("Sampling", total=4) as task:
            for _ in range(4):
                advance(task, 20)

    assert lines_of(work) == ["Training", "Sampling  3/4, 0:00:20 left", "Sampling  4/4"]
