import io
import logging
import re
import sys
from unittest.mock import Mock

from rich.console import Console

import posttrain
from posttrain.config.base import Settings, command
from posttrain.core import progress
from posttrain.core.display import Lines, reporting_to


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


def test_a_notebook_gets_one_output_that_is_redrawn(monkeypatch):
    notebook, now = Mock(), [0.0]
    monkeypatch.setitem(sys.modules, "IPython.display", notebook)
    with reporting_to(Console(force_jupyter=True, get_time=lambda: now[0])):
        logging.getLogger("posttrain.train").info("Resuming.")
        with progress.task("Training", total=400) as task:
            for _ in range(400):
                now[0] += 1 / 100
                task.advance(status="<b>")
    message, _ = notebook.display.call_args_list
    assert message.args[0].text == "Resuming.\n"
    *redrawn, last = (call.args[0] for call in notebook.display.return_value.update.call_args_list)
    assert len(redrawn) < 10
    assert re.search(r'<progress value="3\d\d" max="400">.*&lt;b&gt;', redrawn[-1]["text/html"])
    assert last == {"text/plain": "Training  400/400  <b>"}


def test_a_script_sees_progress_and_messages_once_unless_it_turns_them_off(capsys, caplog):
    @command(Settings)
    def work(settings):
        with progress.task("Training"):
            logging.getLogger("posttrain.train").info("Resuming.")
            logging.getLogger("posttrain.train").warning("Careful.")

    work()
    assert (capsys.readouterr(), caplog.messages) == (("", "Training\nResuming.\n"), ["Careful."])
    with caplog.at_level(logging.WARNING, "posttrain"):
        work()
    assert capsys.readouterr() == ("", "")


def test_a_result_is_its_summary_as_a_cells_value():
    result = posttrain.grade([{"response": "4", "answer": 4}])
    assert result._repr_mimebundle_(include=None, exclude=None)["text/plain"].startswith("1 of 1 correct")
