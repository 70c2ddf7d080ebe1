"""Whatever a tool does, the model gets a message and the run goes on."""

import time

import pytest

from posttrain import UserError
from posttrain.core import objects
from posttrain.rewards import tools
from posttrain.rewards.tools import Toolbox
from posttrain.rewards.worker import Worker

TOOLS = '''
import asyncio, ctypes, os, signal, sys, time
from os import system

def act(how: str) -> str:
    """Misbehaves.

    Args:
        how: In which way.
    """
    if how == "stuck":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    if how in ("hang", "stuck"):
        time.sleep(1000)
    ways = {"raise": lambda: 1 / 0, "exit": sys.exit, "die": lambda: os._exit(3), "huge": lambda: "x" * 10**6}
    return ways.get(how, os.getpid)()

async def meet(who: str) -> str:
    """Returns only once two callers are waiting.

    Args:
        who: The caller.
    """
    _waiting.add(who)
    while len(_waiting) < 2:
        await asyncio.sleep(0.01)
    return who

def _helper(): ...

_waiting = set()
'''


@pytest.fixture(scope="module")
def toolbox(tmp_path_factory):
    (path := tmp_path_factory.mktemp("tools") / "tools.py").write_text(TOOLS)
    worker = Worker(60)
    yield Toolbox([str(path)], None, 0.5, worker)
    worker.close()


def run(toolbox, *calls):
    return toolbox.finish([toolbox.call(0, name, arguments) for name, arguments in calls])


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "words"),
    [
        ("act", None, "malformed", "malformed"),
        ("system", {"command": "true"}, "unknown", "Tool system not found."),
        ("_helper", {}, "unknown", "not found"),
        ("act", {"what": 1}, "exception", "unexpected keyword argument"),
        ("act", {"how": "raise"}, "exception", "{'error': 'division by zero'}"),
        ("act", {"how": "exit"}, "exception", "error"),
        ("act", {"how": "huge"}, "too_long", "1,000,000 characters"),
        ("act", {"how": "hang"}, "timeout", "0.5 seconds"),
        ("meet", {"who": "a"}, "timeout", "0.5 seconds"),
    ],
)
def test_a_failure_becomes_a_message_and_spares_the_worker(toolbox, name, arguments, kind, words):
    before, failed, after = run(toolbox, ("act", {"how": ""}), (name, arguments), ("act", {"how": ""}))
    assert failed.failure == kind and words in failed.text
    assert before == after and not after.failure


def test_async_tools_run_together(toolbox):
    assert [each.text for each in run(toolbox, ("meet", {"who": "a"}), ("meet", {"who": "b"}))] == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize(("how", "kind"), [("die", "crash"), ("stuck", "timeout")])
def test_a_lost_worker_fails_one_call_and_the_rest_are_made_again(toolbox, monkeypatch, how, kind):
    monkeypatch.setattr(tools, "_GRACE_SECONDS", 0.5)
    before, failed, after = run(toolbox, ("act", {"how": ""}), ("act", {"how": how}), ("act", {"how": ""}))
    assert failed.failure == kind and not after.failure and before.text != after.text


def test_a_function_that_hangs_in_this_process_is_left_behind():
    def nap(seconds: float) -> str:
        """Sleeps.

        Args:
            seconds: How long.
        """
        time.sleep(seconds)
        return "awake"

    worker = Worker(60, in_process=True)
    with objects.holding({"tools": [nap]}, ["tools"]) as given:
        toolbox = Toolbox(given["tools"], None, 0.2, worker)
        slow, quick = run(toolbox, ("nap", {"seconds": 3}), ("nap", {"seconds": 0}))
        worker.close()
    assert slow.failure == "timeout" and quick.text == "awake"


@pytest.mark.parametrize(
    ("code", "spec", "words"),
    [
        ("def f(x): ...", "", "f cannot be described to the model"),
        ("_f = 1", "", "has no public function"),
        ("class Game: ...", ":Game", "has no `reset` method"),
    ],
)
def test_code_that_cannot_be_used_is_refused_with_the_cause(tmp_path, code, spec, words):
    (path := tmp_path / "unusable.py").write_text(code)
    worker = Worker(60, in_process=True)
    with pytest.raises(UserError, match=words):
        Toolbox([] if spec else [str(path)], f"{path}{spec}" if spec else None, 1, worker)
    worker.close()
