from unittest.mock import Mock

import pytest
from rich.progress import Progress

from posttrain.core import progress


def test_nested_tasks_reach_any_rich_display_and_finish_on_an_error():
    display = Progress(disable=True)
    with pytest.raises(KeyError), progress.shown_on(display), progress.task("Training", total=5, done=2):
        with progress.task("Evaluating") as inner:
            inner.advance()
            running = [(each.description, each.completed, each.total) for each in display.tasks]
        raise KeyError
    assert running == [("Training", 2, 5), ("Evaluating", 1, None)]
    assert not display.tasks


def test_tasks_count_in_silence_once_the_display_is_gone(capsys):
    display = Mock()
    with progress.shown_on(display):
        pass
    with progress.task("Training", total=9, done=4) as task:
        task.advance(2, status="reward 0.31")
        task.advance()
    assert (task.done, task.status) == (7, "reward 0.31")
    assert not display.method_calls
    assert capsys.readouterr() == ("", "")
