"""Estimates against real launches, running out of memory, and what dry runs say."""

import errno
import json
import math
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import posttrain
from posttrain import Policy, UserError
from posttrain.cli import main
from posttrain.kernels import memory
from posttrain.model import ModelSource, Network, verify
from posttrain.quant import Matrix
from posttrain.train.optimizer import Optimizer
from tests import tiny

# Large enough that the weights, and not Python, decide the peak.
LARGE = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "head_dim": 64,
    "vocab_size": 100_000,
    "initializer_range": 0.02,
    "dtype": torch.bfloat16,
}


@pytest.mark.slow
def test_a_launch_stays_under_its_estimate(tiny_model, pytestconfig):
    # A child's peak starts from its parent's, so the parent must be a small process.
    arguments = "rl", tiny_model("olmo2", **LARGE), "--lora-rank 4 --kl 0.01"
    script = f"import json, benchmarks.memory as m; print(json.dumps(m.measure(*{arguments})))"
    row = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath))
    peak = max(float(row["Peak, GB"]), float(row["Peak when resumed, GB"]))
    assert 0.7 * float(row["Estimate, GB"]) < peak < float(row["Estimate, GB"])


def test_an_unlisted_family_is_checked_with_no_copy_in_fp32(tiny_model, monkeypatch):
    loaded, packed_bits, load, repack = [], set(), ModelSource.load, Matrix.repack

    def noting_load(source, **options):
        assert all(earlier() is None for earlier in loaded)
        model = load(source, **options)
        assert model.dtype == torch.bfloat16
        loaded.append(weakref.ref(model.model.layers[0].mlp.up_proj.weight))
        return model

    def noting_repack(matrix, scheme):
        packed_bits.add(matrix.bits(scheme))
        repack(matrix, scheme)

    monkeypatch.setattr(ModelSource, "load", noting_load)
    monkeypatch.setattr(Matrix, "repack", noting_repack)
    assert Policy.load(tiny_model("olmo2", dtype=torch.bfloat16), lora_rank=2).exact
    assert (len(loaded), packed_bits) == (2, {8})


def test_the_check_of_a_16_bit_model_still_finds_a_small_fault(tiny_model, monkeypatch):
    logits = Network._logits
    monkeypatch.setattr(Network, "_logits", lambda *arguments: 1.01 * logits(*arguments))
    with pytest.raises(UserError, match="log-probabilities differ"):
        Policy.load(tiny_model("olmo2", dtype=torch.bfloat16), lora_rank=2)


def system_refuses(*_, **__):
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda *_, **__: torch.empty(1 << 60, dtype=torch.int8),
        lambda *_, **__: bytes(1 << 60),
        system_refuses,
    ],
    ids=["torch", "python", "mmap"],
)
@pytest.mark.parametrize("place", ["reading", "checking"])
def test_running_out_of_memory_is_not_blamed_on_the_model(tiny_model, monkeypatch, exhaust, place):
    if place == "reading":
        monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", exhaust)
    else:
        monkeypatch.setattr(verify, "_plain_logprobs", exhaust)
    with pytest.raises(UserError, match=r"^The machine ran out of memory"):
        Policy.load(tiny_model("olmo2"))


def test_running_out_of_memory_in_a_step_is_explained(jobs, monkeypatch):
    monkeypatch.setattr(Optimizer, "step", system_refuses)
    with pytest.raises(UserError, match="ran out of memory"):
        posttrain.sft(**jobs.sft("run"))


def test_the_peak_remembers_memory_that_was_freed():
    wanted = memory.resident_bytes() + 100_000_000
    torch.ones(100_000_000, dtype=torch.int8)
    assert memory.peak_bytes(memory.CPU) > wanted - 20_000_000 > memory.resident_bytes()


def test_a_dry_run_of_sft_reports_the_first_step_and_writes_nothing(jobs):
    before = set(jobs.folder.iterdir())
    result = posttrain.sft(**jobs.sft("run", steps=None, epochs=2), dry_run=True)
    assert set(jobs.folder.iterdir()) == before
    posttrain.sft(**jobs.sft("run", steps=1))
    [first] = tiny.lines_of(jobs.folder / "run" / "metrics.jsonl")
    assert (result.rows, result.steps, result.loss, result.tokens) == (21, 10, first["loss"], first["tokens"])
    assert result.expected_seconds == pytest.approx(10 * result.seconds_per_step)
    assert f"measured peak: {result.measured_memory_gb:.1f} GB" in str(result)
    assert result.measured_memory_gb > 0.1 and "smaller step" not in str(result)


def test_sft_needs_a_folder_unless_it_is_a_dry_run(jobs, capsys):
    given = ["sft", "--model", jobs.model, "--data", str(jobs.pairs), "--batch-size", "20"]
    assert main(given) == 2 and "--out is required" in capsys.readouterr().err
    assert main([*given, "--dry-run"]) == 0
    assert "in a smaller step than the run's (8 rows of 20)" in capsys.readouterr().out


@pytest.mark.parametrize("keep_activations", [True, False])
def test_a_dry_run_with_no_signal_still_updates(jobs, monkeypatch, keep_activations):
    norms, step = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda *arguments: norms.append(step(*arguments)) or norms[-1])
    (reward := jobs.folder / "constant.py").write_text(
        "def f(completions, **_): return [0] * len(completions)"
    )
    given = jobs.rl("run", prompts_per_step=12, keep_activations=keep_activations) | {"reward": f"{reward}:f"}
    result = posttrain.rl(**given, dry_run=True)
    assert result.groups_with_signal == 0 and len(norms) == 1 and norms[0] > 0
    assert "in a smaller step than the run's (8 rows of 12)" in str(result)


def test_with_no_gold_answer_a_dry_run_shows_reward_and_no_pass_rate(jobs):
    (reward := jobs.folder / "two.py").write_text("def f(completions, **_): return [2] * len(completions)")
    prompts = jobs.write("prompts", [{"prompt": f"Say {n}"} for n in range(5)])
    result = posttrain.rl(**jobs.rl("run") | {"data": prompts, "reward": f"{reward}:f"}, dry_run=True)
    assert "Mean reward on 5 problems: 2.000" in str(result)
    assert math.isnan(result.pass_rate) and "Pass rate" not in str(result) and "gold" not in str(result)


def test_a_run_warns_as_it_starts_if_the_disk_is_too_full(jobs, monkeypatch, caplog):
    run = Path(posttrain.sft(**jobs.sft("roomy", steps=1)).out)
    written = sum(each.stat().st_size for each in run.rglob("*.safetensors"))
    for share, warns in ((1.1, False), (0.9, True)):
        monkeypatch.setattr("shutil.disk_usage", lambda _, share=share: SimpleNamespace(free=share * written))
        posttrain.sft(**jobs.sft(f"run-{share}", steps=1))
        assert ("GB is free there" in caplog.text) == warns
