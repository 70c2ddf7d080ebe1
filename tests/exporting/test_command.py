"""The card, the refusals, and what is left on the disk."""

import errno
import json
import sys
import tomllib

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import posttrain
from posttrain import UserError
from posttrain.cli import main
from posttrain.exporting.destination import Destination
from tests import tiny
from tests.exporting.models import DENSE_GRANITE_4, WHOLE_GROUPS

_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def test_the_command(run, tmp_path, capfd):
    out = tmp_path / "new" / "policy.gguf"
    assert main(["export", str(run), "--format", "gguf", "--out", str(out), "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["weights"], result["notes"], result["bytes"]) == ("Q4_0", [], out.stat().st_size)
    assert names_in(out.parent) == ["policy.gguf", "policy.gguf.Modelfile", "policy.gguf.md"]
    card = (out.parent / "policy.gguf.md").read_text()
    settings = tomllib.loads(card.partition("```toml")[2].partition("```")[0])
    assert (settings["quant"], settings["group_size"]) == ("w4a8", 2)
    assert str(run.parent) not in card


def test_the_card_of_an_rl_run(edited, tmp_path):
    metrics = [
        {"step": 0, "eval_accuracy": 0.13, "eval_interval": [0.1, 0.165]},
        {"step": 1, "reward": 0.25},
        {"step": 2, "reward": 0.75, "eval_accuracy": 0.5, "eval_interval": [0.45, 0.55]},
    ]
    result = posttrain.export(
        edited(metrics=metrics, model="org/base", steps=9), format="hf", out=tmp_path / "o"
    )
    card = ModelCard.load(result.card)
    assert card.data.base_model == "org/base"
    for fact in (
        "step 0: 13.0% (90% interval 10.0% to 16.5%)",
        "step 2: 50.0% (90% interval 45.0% to 55.0%)",
        "reward: 0.250 at the start, 0.750 at the end",
        "logged 2 of its 9 steps",
        "also rounds activations to 8 bits",
    ):
        assert fact in card.text


def test_a_run_in_fp32_is_rounded_only_when_asked(edited, tmp_path):
    metrics = [{"step": 1, "loss": 2.0, "epoch": 0.5, "eval_loss": 1.5}]
    folder = edited("sft", metrics, quant="none", steps=None, epochs=2.0)
    with pytest.raises(UserError, match=r"trained with --quant none. Use --quant w8a16 or --quant w4a16"):
        posttrain.export(folder, format="gguf", out=tmp_path / "m.gguf")
    posttrain.export(folder, format="gguf", quant="w8a8", out=tmp_path / "m.gguf")
    card = (tmp_path / "m.gguf.md").read_text()
    assert "loss at step 1: 1.5000" in card and "not the weights that its results describe" in card
    assert "logged 0.5 of its 2 epochs" in card


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "compressed-tensors"}, "cannot hold w4a8.*--format gguf.*--quant w4a16"),
        ({"format": "gguf", "quant": "fp8"}, "cannot hold fp8.*--quant w8a16"),
        ({"format": "gguf", "quant": "none"}, "--format hf"),
        ({"format": "hf", "weights": "dequantized", "quant": "none"}, "holds 8-bit or 4-bit"),
        ({"format": "hf", "weights": "master", "quant": "w8a8"}, "are unrounded"),
        ({"format": "gguf", "weights": "master"}, "is for --format hf"),
        ({"format": "hf", "round_embedding": True}, "is for --format gguf"),
        ({"format": "hf", "check": "builtin:arithmetic"}, "--check is for --format gguf"),
        ({"format": "gguf", "check_limit": 5}, "no use without --check"),
        ({"format": "gguf", "check": "builtin:arithmetic", "llama_server": "absent"}, "is not a program"),
        ({"format": "gguf", "check": "absent.jsonl", "llama_server": sys.executable}, "--check: .*absent"),
    ],
)
def test_a_scheme_that_the_format_cannot_hold(run, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        posttrain.export(run, out=tmp_path / "out", **settings)
    assert not names_in(tmp_path)


@pytest.mark.parametrize(
    ("format", "family", "changes", "cause"),
    [
        ("gguf", "gpt2", {}, "gpt2 model, not one of llama, mistral, qwen2, qwen3"),
        ("compressed-tensors", "mixtral", {}, "mixtral model"),
        ("gguf", "llama", {"intermediate_size": 100}, "down_proj.weight has 100 inputs"),
        ("compressed-tensors", "llama", {"intermediate_size": 100}, "not a multiple of 32"),
        ("gguf", "llama", {"hidden_act": "gelu"}, "activation is gelu"),
        ("gguf", "llama", {"rope_parameters": _YARN | {"beta_fast": 16.0}}, "YaRN's beta_fast"),
        ("gguf", "gemma2", {}, "query_pre_attn_scalar is 256"),
        ("gguf", "lfm2", {}, "no biases for its convolutions"),
        ("gguf", "qwen3_moe", {}, "add up to 1"),
        ("gguf", "qwen2", {"head_dim": 32}, "add up to its hidden size"),
        ("gguf", "qwen3", {"attention_bias": True}, "no attention biases"),
        ("gguf", "granitemoehybrid", DENSE_GRANITE_4 | {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("gguf", "granitemoehybrid", DENSE_GRANITE_4 | {"num_local_experts": 2}, "mixture of experts"),
    ],
)
def test_a_model_that_the_format_cannot_hold(format, family, changes, cause, tmp_path):
    folder = tiny.save(tmp_path / "model", family, **WHOLE_GROUPS | changes)
    with pytest.raises(UserError, match=f"{cause}.*Use --format hf"):
        posttrain.export(folder, format=format, quant="w8a16", out=tmp_path / "out")


def test_a_server_that_does_not_start_costs_no_export(run, tmp_path):
    check = {"check": "builtin:arithmetic", "check_limit": 1, "llama_server": sys.executable}
    with pytest.raises(UserError, match=r"(?s)was written, but --check failed.*did not load.*--model"):
        posttrain.export(run, format="gguf", out=tmp_path / "m.gguf", **check)
    assert "m.gguf" in names_in(tmp_path)


def test_a_folder_with_no_model(edited, tmp_path):
    with pytest.raises(UserError, match="no folder"):
        posttrain.export(tmp_path / "absent", format="gguf", out=tmp_path / "out")
    with pytest.raises(UserError, match="`posttrain score`, which trains no model"):
        posttrain.export(edited("score"), format="hf", out=tmp_path / "out")


@pytest.mark.parametrize(
    ("format", "value", "cause"),
    [("hf", torch.nan, "not finite"), ("hf", 1e9, "too large"), ("gguf", 1e9, "too large")],
)
def test_broken_weights_leave_nothing(edited, format, value, cause, tmp_path):
    path, name = edited() / "model" / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    stored = {key: values.clone() for key, values in load_file(path).items()}
    stored[name][3, 3] = value
    path.with_name("calibration.posttrain").unlink()  # Under a stored scale, a large weight is only clipped.
    save_file(stored, path)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        posttrain.export(tmp_path / "run", format=format, out=tmp_path / "out")
    assert names_in(tmp_path) == ["run"]


@pytest.mark.parametrize(
    ("format", "out", "message"),
    [
        ("hf", ".", "already exists"),
        ("hf", "mine.md", "already exists"),
        ("gguf", "mine.md", "already exists"),
        ("gguf", "mine", r"mine\.md already exists"),
        ("gguf", ".", "is a folder"),
        ("gguf", "mine.md/below", "Cannot write"),
    ],
)
def test_nothing_is_overwritten(run, format, out, message, tmp_path):
    (tmp_path / "mine.md").write_text("notes")
    with pytest.raises(UserError, match=message):
        posttrain.export(run, format=format, out=tmp_path / out)
    assert names_in(tmp_path) == ["mine.md"] and (tmp_path / "mine.md").read_text() == "notes"


@pytest.mark.parametrize("is_file", [True, False])
def test_a_full_disk_a_second_export_and_a_late_arrival(is_file, tmp_path):
    out = Destination(tmp_path / "out", is_file)
    with pytest.raises(UserError, match="Free some space"), out.writing() as unfinished:
        unfinished.card.write_text("half")
        raise OSError(errno.ENOSPC, "full")
    assert not names_in(tmp_path)
    with pytest.raises(UserError, match="already exists"), out.writing():
        with pytest.raises(UserError, match="Another command"), out.writing():
            pass
        out.path.write_text("theirs")
    assert names_in(tmp_path) == ["out"] and out.path.read_text() == "theirs"
