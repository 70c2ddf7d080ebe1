"""What befalls one process ends them all, with one message, and loses only the steps since a checkpoint."""

import atexit
import os
import signal
import sys
from pathlib import Path

import pytest

import posttrain
from posttrain import UserError
from posttrain.distributed import current_group
from posttrain.train.rl import RLTrainer
from tests.forks import arguments
from tests.jobs import full_disk, outcome

pytestmark = pytest.mark.slow


def with_signal(monkeypatch, forks, command_line, step, rank, name):
    take_step = RLTrainer.step

    def signalled(self):
        if (self.steps_done + 1, current_group().rank) == (step, rank):
            os.kill(os.getpid(), getattr(signal, name))
        return take_step(self)

    with monkeypatch.context() as patch:
        patch.setattr(RLTrainer, "step", signalled)
        return forks.launch(command_line)


def test_a_killed_or_interrupted_process_ends_the_rest_and_the_same_command_resumes(jobs, forks, monkeypatch):
    settings = {"steps": 5, "checkpoint_every": 2, "shard": True}
    forks.finish(arguments("rl", **jobs.rl("unbroken", **settings)))
    command_line, out = arguments("rl", **jobs.rl("run", **settings)), jobs.folder / "run"

    rank_zero, other = with_signal(monkeypatch, forks, command_line, 1, 1, "SIGTERM")
    assert (rank_zero.wait(), other.wait()) == (130, 130)
    assert "will save and stop" in rank_zero.err and "Saved step 1" in rank_zero.err and not other.err

    rank_zero, other = with_signal(monkeypatch, forks, command_line, 4, 1, "SIGKILL")
    assert (rank_zero.wait(), other.wait()) == (1, -signal.SIGKILL)
    assert "Another process was killed" in rank_zero.err and "Traceback" not in rank_zero.err

    rank_zero, other = with_signal(monkeypatch, forks, command_line, 5, 0, "SIGKILL")
    assert (rank_zero.wait(), other.wait()) == (-signal.SIGKILL, 1)
    assert "Resuming after step 2" in rank_zero.err and "Another process was killed" in other.err

    rank_zero, _ = forks.finish(command_line)
    assert "Resuming after step 4" in rank_zero.err
    assert outcome(out) == outcome(jobs.folder / "unbroken")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_gloo_thread_lives_on_to_abort_pythons_shutdown(jobs, forks):
    def count_threads():
        print(sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")))

    def work():
        atexit.register(count_threads)  # the first to register is the last to run
        posttrain.sft(**jobs.sft("run"))
        count_threads()

    for process in forks.finish(work):
        *_, at_work, at_exit = process.out.split()
        assert int(at_work) > 0 and int(at_exit) == 0


def test_a_fault_on_one_process_is_reported_once(jobs, forks):
    settings = jobs.rl("run")

    def work():
        data = settings["data"] if os.environ["RANK"] == "0" else "absent.jsonl"
        return posttrain.cli.main(arguments("rl", **settings | {"data": data}))

    rank_zero, other = forks.launch(work)
    assert (rank_zero.wait(), other.wait()) == (2, 2)
    [error] = [line for line in rank_zero.err.splitlines() if not line.startswith("Reading")]
    assert error.startswith("error: Process 1: absent.jsonl") and not other.err


def test_every_process_raises_the_fault_and_can_go_on(jobs, forks, tiny_model):
    posttrain.sft(**jobs.sft("taken"))
    shorter = jobs.folder / "shorter.jsonl"
    shorter.write_text(jobs.pairs.read_text().partition("\n")[2])

    def work():
        with pytest.raises(UserError, match="holds a different run"):
            posttrain.sft(**jobs.sft("taken", lr=0.5))
        is_rank_zero = current_group().is_rank_zero
        with pytest.raises(UserError, match="Processes 0 and 1 differ in --data"):
            posttrain.sft(**jobs.sft("run", data=jobs.pairs if is_rank_zero else shorter))
        assert posttrain.cli.main(["grade", "absent.jsonl"]) == 2

        with pytest.raises(UserError, match=r"checkpoint of step 4.*Free some space"), full_disk(100_000):
            posttrain.sft(**jobs.sft("taken", steps=4, shard=True))
        assert posttrain.sft(**jobs.sft("taken", steps=4, shard=True)).steps == 4

    rank_zero, _ = forks.finish(work)
    assert "`grade` runs in one process" in rank_zero.err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(ZeroDivisionError, 1, "failed"), (KeyboardInterrupt, 130, "was interrupted")],
)
def test_a_process_that_leaves_unannounced_hangs_nobody(jobs, forks, monkeypatch, error, status, message):
    step = RLTrainer.step

    def only_rank_zero_steps(self):
        if not current_group().is_rank_zero:
            raise error
        return step(self)

    monkeypatch.setattr(RLTrainer, "step", only_rank_zero_steps)
    rank_zero, other = forks.launch(arguments("rl", **jobs.rl("run")))
    assert (rank_zero.wait(), other.wait()) == (status, status)
    assert f"Another process {message}" in rank_zero.err and ("Traceback" in other.err) == (status == 1)
