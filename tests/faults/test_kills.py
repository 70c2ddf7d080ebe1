"""`kill -9` at random moments, then the same command again. A moment is a count of calls, and not a time."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import posttrain.commands.sweep  # once here, and not in every child
from posttrain.cli import main
from posttrain.train.sft import SFTTrainer
from tests.forks import arguments, wait_until
from tests.jobs import outcome

pytestmark = pytest.mark.slow

PACKAGE = Path(posttrain.__file__).parent
# Writing is a sliver of the work, and is where a kill can do harm, so it gets moments of its own.
WRITERS = ("runs", "core/durable", "core/strict_json", "quality/store", "quality/publishing")
PLACES = {"anywhere": (str(PACKAGE),), "writing": tuple(str(PACKAGE / name) for name in WRITERS)}


def traced(command_line, counts, fatal=None):
    """Work for a child. It saves how many calls it made in each place, unless it reaches the `fatal` one."""
    calls = dict.fromkeys(PLACES, 0)

    def count(frame, event, argument):
        for place, files in PLACES.items():
            if not frame.f_code.co_filename.startswith(files):
                return
            calls[place] += 1
            if (place, calls[place]) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    def work():
        sys.settrace(count)
        status = main(command_line)
        counts.write_text(" ".join(map(str, calls.values())))
        return status

    return work


def moments(counts, **numbers):
    """One from each equal stretch of a place's calls."""
    chance, totals = random.Random(0), dict(zip(PLACES, map(int, counts.read_text().split()), strict=True))
    return [
        (place, 1 + int((stretch + chance.random()) / number * 0.98 * totals[place]))
        for place, number in numbers.items()
        for stretch in range(number)
    ]


def scores(out):
    return [(out / name).read_bytes() for name in ("scores.jsonl", "layers.parquet")]


@pytest.mark.parametrize("command", ["rl", "sft", "score"])
def test_a_killed_command_resumes_to_the_results_of_an_unbroken_one(jobs, forks, threads, command):
    threads(1)  # as in the children
    changes = {
        "rl": {"steps": 4, "prompts_per_step": 2, "checkpoint_every": 1, "eval_data": jobs.problems},
        "sft": {"steps": 6, "checkpoint_every": 2, "eval_data": jobs.pairs, "eval_every": 3},
        "score": {"limit": 8},
    }
    results, counts = scores if command == "score" else outcome, jobs.folder / "counts"

    def command_line(out):
        return arguments(command, **getattr(jobs, command)(out, **changes[command]))

    assert main(command_line("unbroken")) == 0  # here too, so that every child finds the same caches
    assert forks.start(traced(command_line("counted"), counts)).wait() == 0
    for moment in moments(counts, anywhere=2, writing=3):
        out = "{}-{}".format(*moment)
        assert forks.start(traced(command_line(out), counts, moment)).wait() == -signal.SIGKILL
        assert main(command_line(out)) == 0
        assert results(jobs.folder / out) == results(jobs.folder / "unbroken"), moment


@pytest.fixture
def sweep(jobs, forks, monkeypatch):
    """The command line of a sweep, whose jobs are forked and not started afresh."""

    class ForkedJob:
        def __init__(self, command, stdout, stderr, env, **_):
            def work():
                sys.settrace(None)
                os.dup2(stdout.fileno(), 1)
                os.dup2(stderr.fileno(), 2)
                return main(command[3:])

            self._child = forks.start(work, env)
            (jobs.folder / f"{self._child.pid}.job").touch()

        returncode = property(lambda self: self._child.status)

        def poll(self):
            return self._child.status if self._child.has_ended() else None

        def wait(self):
            return self._child.wait()

        def terminate(self):
            os.kill(self._child.pid, signal.SIGTERM)

        __class_getitem__ = classmethod(lambda cls, _: cls)

    monkeypatch.setattr(
        "posttrain.runs.jobs.subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": ForkedJob})
    )
    settings = f"model = '{jobs.model}'\ndata = '{jobs.pairs}'\nsteps = 4\ncheckpoint_every = 2"
    (file := jobs.folder / "sweep.toml").write_text(
        f"command = 'sft'\n[settings]\n{settings}\n[grid]\nseed = [0, 1]"
    )
    return lambda out: ["sweep", str(file), "--out", str(jobs.folder / out)]


def has_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stopped_sweep_leaves_no_job_running_and_resumes(jobs, forks, sweep, monkeypatch):
    def resumes(out):
        wait_until(lambda: all(has_gone(int(path.stem)) for path in jobs.folder.glob("*.job")))
        assert forks.start(sweep(out)).wait() == 0
        for job in ("seed=0", "seed=1"):
            assert outcome(jobs.folder / out / "runs" / job) == outcome(jobs.folder / "unbroken/runs" / job)

    counts = jobs.folder / "counts"
    assert forks.start(traced(sweep("unbroken"), counts)).wait() == 0
    for moment in moments(counts, writing=3):
        out = "{}-{}".format(*moment)
        assert forks.start(traced(sweep(out), counts, moment)).wait() == -signal.SIGKILL
        resumes(out)

    step = SFTTrainer.step
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):

        def stops_the_sweep(self, number=number):
            if self.steps_done == 2:
                heard = []
                defer = signal.signal(signal.SIGTERM, lambda *given: heard.append(defer(*given)))
                os.kill(os.getppid(), number)
                wait_until(lambda: heard)  # the sweep passes a signal on; if it was killed, this job must end
            return step(self)

        with monkeypatch.context() as patch:
            patch.setattr(SFTTrainer, "step", stops_the_sweep)
            assert forks.start(sweep(number.name)).wait() == status
        resumes(number.name)
        resumed_from = 2 if number == signal.SIGKILL else 3
        assert (
            f"Resuming after step {resumed_from}"
            in (jobs.folder / number.name / "jobs/seed=0.log").read_text()
        )
