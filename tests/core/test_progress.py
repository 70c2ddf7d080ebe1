from unittest.mock import Mock, call

import pytest

from posttrain.core import progress


def test_nested_tasks_reach_the_display_and_finish_on_an_error():
    display = Mock()
    with pytest.raises(KeyError), progress.shown_on(display), progress.task("Training", total=5) as outer:
        with progress.task("Evaluating") as inner:
            inner.advance()
        raise KeyError
    assert display.method_calls == [
        call.start(outer),
        call.start(inner),
        call.update(inner),
        call.finish(inner),
        call.finish(outer),
    ]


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
