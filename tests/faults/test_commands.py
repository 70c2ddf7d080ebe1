"""Signals, a full disk, damage, a rival and divergence, as whole commands meet them."""

import gc
import signal

import psutil
import pytest
import torch

import posttrain
from posttrain.cli import main
from posttrain.selection.spectra import Spectra
from posttrain.train.rl import RLTrainer
from posttrain.train.sft import SFTTrainer
from tests import tiny
from tests.forks import arguments, wait_until
from tests.jobs import full_disk, metrics, outcome, weights


def before_call(monkeypatch, owner, name, number, action):
    calls, method = iter(range(1, 10**6)), getattr(owner, name)

    def replacement(*given, **named):
        if next(calls) == number:
            action()
        return method(*given, **named)

    monkeypatch.setattr(owner, name, replacement)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_work_in_hand_and_saves_it(jobs, monkeypatch, capfd, number):
    before_call(monkeypatch, SFTTrainer, "step", 2, lambda: signal.raise_signal(number))
    assert main(arguments("sft", **jobs.sft("run"))) == 130
    assert "Saved step 2" in capfd.readouterr().err and weights(jobs.folder / "run")
    assert [path.name[:11] for path in (jobs.folder / "run/checkpoints").iterdir()] == ["step-000002"]

    before_call(monkeypatch, Spectra, "__call__", 3, lambda: signal.raise_signal(number))
    assert main(arguments("score", **jobs.score("scores"))) == 130
    assert len(tiny.lines_of(jobs.folder / "scores/parts/spectrum.jsonl")) == 3


def test_a_full_disk_and_then_a_damaged_checkpoint_cost_only_time(jobs, capfd):
    def train(out, steps):
        return main(arguments("sft", **jobs.sft(out, steps=steps, schedule="constant", checkpoint_every=1)))

    assert train("unbroken", 4) == train("run", 2) == 0
    with full_disk(100_000):
        assert train("run", 4) == 2
    assert "Free some space" in capfd.readouterr().err
    assert train("run", 3) == 0
    newest = max((jobs.folder / "run/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-4] + b"rot!")
    assert train("run", 4) == 0
    assert f"{newest} is damaged" in capfd.readouterr().err
    assert outcome(jobs.folder / "run") == outcome(jobs.folder / "unbroken")


def test_a_folder_is_refused_while_another_process_has_it_and_free_once_that_is_killed(
    jobs, forks, monkeypatch, capfd
):
    command_line, waiting = arguments("sft", **jobs.sft("run")), jobs.folder / "waiting"
    with monkeypatch.context() as patch:
        before_call(patch, SFTTrainer, "step", 2, lambda: (waiting.touch(), signal.pause()))
        first = forks.start(command_line)
    wait_until(waiting.exists)
    assert main(command_line) == 2
    assert "Another command is using" in capfd.readouterr().err and len(metrics(jobs.folder / "run")) == 1
    first.kill()
    assert main(command_line) == 0


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_whose_gradient_is_not_finite_is_skipped_and_reported(jobs, monkeypatch, caplog, optimizer):
    settings, backward = {"schedule": "constant", "optimizer": optimizer}, SFTTrainer.backward
    posttrain.sft(**jobs.sft("run", steps=1, **settings))
    before = {name: each.clone() for name, each in weights(jobs.folder / "run").items()}
    with monkeypatch.context() as patch:
        patch.setattr(SFTTrainer, "backward", lambda self, rows, tokens: backward(self, rows, torch.nan))
        assert posttrain.sft(**jobs.sft("run", steps=2, **settings)).skipped_updates == 1
    assert all(before[name].equal(each) for name, each in weights(jobs.folder / "run").items())
    assert "was not finite" in caplog.text
    posttrain.sft(**jobs.sft("run", steps=3, **settings))
    assert all(each.isfinite().all() for each in weights(jobs.folder / "run").values())


@pytest.mark.slow
def test_memory_stays_flat_over_300_steps(jobs, monkeypatch):
    resident, step = {}, RLTrainer.step

    def measured(self):
        if self.steps_done in (99, 299):
            gc.collect()
            tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
            resident[self.steps_done] = psutil.Process().memory_info().rss, tensors
        return step(self)

    monkeypatch.setattr(RLTrainer, "step", measured)
    settings = {"steps": 300, "prompts_per_step": 2, "lr": 1e-5, "checkpoint_every": 50}
    assert posttrain.rl(**jobs.rl("run", **settings)).updates > 280
    (early, early_tensors), (late, late_tensors) = resident.values()
    assert late - early < 10e6 and late_tensors == early_tensors
