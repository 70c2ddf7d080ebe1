"""Commands in processes of their own. They are forked, as starting Python with torch takes ten seconds."""

import atexit
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from accelerate import PartialState

import posttrain.train.loop
import posttrain.train.memory
import posttrain.train.optimizer
import posttrain.train.rl
import posttrain.train.rl_loss
import posttrain.train.sft  # noqa: F401 (these are imported once here, and not in every child)
from posttrain.cli import main

PATIENCE = 300  # seconds, after which a process counts as hung


def arguments(command, **settings):
    def flag(name, value):
        name = name.replace("_", "-")
        return (
            [f"--{name}"]
            if value is True
            else [f"--no-{name}"]
            if value is False
            else [f"--{name}", str(value)]
        )

    return [command, *(word for each in settings.items() for word in flag(*each))]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@dataclass
class Child:
    pid: int
    logs: Path
    status: int | None = None

    def has_ended(self):
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is not None

    def wait(self):
        wait_until(self.has_ended)
        return self.status

    def kill(self):
        if not self.has_ended():
            os.kill(self.pid, signal.SIGKILL)
        return self.wait()

    @property
    def out(self):
        return (self.logs / f"{self.pid}.out").read_text()

    @property
    def err(self):
        return (self.logs / f"{self.pid}.err").read_text()


class Forks:
    def __init__(self, logs):
        self._logs, self._children = logs, []

    def start(self, work, environment=()):
        """`work` is a command line, or a function that returns an exit status."""
        if pid := os.fork():
            self._children.append(Child(pid, self._logs))
            return self._children[-1]
        status = 1
        try:
            self._become_a_new_program(dict(environment))
            status = work() if callable(work) else main(work)
        except BaseException:
            traceback.print_exc()
        finally:
            atexit._run_exitfuncs()
            os._exit(status or 0)

    def launch(self, work, processes=2):
        """As torchrun would, but it does not end the rest when one fails."""
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
        }
        return [self.start(work, shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(processes)]

    def finish(self, work, processes=2):
        group = self.launch(work, processes)
        assert [each.wait() for each in group] == [0] * processes, "\n".join(each.err for each in group)
        return group

    def end_all(self):
        for child in self._children:
            child.kill()

    def _become_a_new_program(self, environment):
        atexit._clear()
        PartialState._reset_state()
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        os.environ.update(environment, OMP_NUM_THREADS="1")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(self._logs / f"{os.getpid()}.{name}", os.O_WRONLY | os.O_CREAT, 0o600), number)
        sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1) for number in (1, 2))


@contextmanager
def forks_in(logs):
    forks = Forks(logs)
    try:
        yield forks
    finally:
        forks.end_all()


@pytest.fixture
def forks(tmp_path):
    with forks_in(tmp_path) as started:
        yield started
