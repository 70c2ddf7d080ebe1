"""Runs real subprocesses, with a contender whose timings are scripted."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.speed import results, runner
from benchmarks.speed.contenders import Contender
from benchmarks.speed.machine import Machine
from benchmarks.speed.workload import Batch, Prompt, Workload
from posttrain.core.errors import UserError

SCRIPT = """
import os
from benchmarks.speed.workload import Timing

def measure(workload, batches, record):
    ballast = b"x" * int(os.environ.get("BALLAST", 0))
    for batch in batches:
        if str(batch.repeat) == os.environ.get("FAIL_AT"):
            raise MemoryError("scripted")
        record(batch, Timing(1.0, 10, {"process": os.getpid(), "threads": os.environ["OMP_NUM_THREADS"]}))
"""
SCRIPTED = Contender("sample/scripted", "scripted:measure", ("psutil",))
WORKLOAD = Workload("model", threads=3)
BATCHES = [Batch(repeat, [Prompt(f"question {repeat}", "1", [4, 5, 6])]) for repeat in range(3)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "scripted.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(runner.__file__).parents[2])]))

    def run(contender=SCRIPTED, workload=WORKLOAD, batches=BATCHES, fresh=False):
        return runner.run(contender, workload, batches, Machine("processor", [], 2, 8), tmp_path, fresh)

    return run


def processes(outcome):
    return {result.repeat: result.details["process"] for result in outcome.results}


def test_a_stopped_run_resumes_at_the_missing_repeat(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FAIL_AT", "1")
    stopped = run()
    assert "exit status 1" in stopped.failed
    assert "MemoryError: scripted" in (tmp_path / "sample-scripted.log").read_text()
    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('{"version": 1, "set')

    monkeypatch.delenv("FAIL_AT")
    resumed = run()
    first, second, third = processes(resumed).values()
    assert first == processes(stopped)[0] != second == third
    assert "line 2 was cut short" in caplog.text
    assert run() == resumed


@pytest.mark.parametrize(
    "change",
    [
        {"fresh": True},
        {"workload": replace(WORKLOAD, threads=1)},
        {"batches": [Batch(0, [Prompt("another question", "1", [4, 5, 6])])]},
    ],
)
def test_a_change_is_measured_again(run, change):
    before = run()
    assert processes(run(**change))[0] != processes(before)[0]


def test_a_new_version_is_measured_again(run, monkeypatch):
    before = run()
    monkeypatch.setattr(runner, "version_of", lambda module: "99")
    assert processes(run())[0] != processes(before)[0]


def test_a_contender_gets_the_threads_and_is_charged_only_its_own_memory(run, monkeypatch):
    ours = b"x" * 300_000_000
    monkeypatch.setenv("BALLAST", "100000000")
    result = run().results[0]
    assert 100_000_000 < result.peak_memory_bytes < len(ours)
    assert (result.details["threads"], result.prompt_tokens) == ("3", 3)


def test_an_absent_peer_is_skipped(run):
    assert run(replace(SCRIPTED, modules=("no_such_peer",))).skipped == "not installed: no_such_peer"


def test_results_of_another_format_are_refused(tmp_path):
    (tmp_path / "results.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(UserError, match="line 1 is not in format 1"):
        results.read(tmp_path / "results.jsonl")
