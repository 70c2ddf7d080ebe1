"""`hf` and `compressed-tensors`, loaded by plain transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    CompressedTensorsConfig,
)

import posttrain
from posttrain import Policy
from tests import tiny
from tests.exporting.models import assert_holds


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gemma2", "granitemoe", "mixtral", "qwen3_moe"])
def test_dequantized_weights_are_the_policys(tiny_model, family, tmp_path):
    result = posttrain.export(tiny_model(family), format="hf", quant="w4a16", out=tmp_path)
    assert result.weights == "dequantized"
    assert_holds(tiny.plain(tmp_path), Policy.load(tiny_model(family), "w4a16"))


def test_a_vision_tower_stays_unrounded(tiny_vlm, tmp_path):
    posttrain.export(tiny_vlm, format="hf", quant="w8a16", out=tmp_path)
    assert_holds(AutoModelForImageTextToText.from_pretrained(tmp_path), Policy.load(tiny_vlm, "w8a16"))
    assert AutoProcessor.from_pretrained(tmp_path).image_processor


def test_a_run_gives_its_own_scheme_or_its_masters(run, tmp_path):
    assert posttrain.export(run, format="hf", out=tmp_path / "policy").quant == "w4a8"
    assert_holds(tiny.plain(tmp_path / "policy"), Policy.load(run, "w4a8"))
    result = posttrain.export(run / "model", format="hf", weights="master", out=tmp_path / "master")
    assert result.weights == "master"
    assert "trained and evaluated with --quant w4a8" in result.notes[0]
    actual, expected = (
        load_file(each / "model.safetensors") for each in (tmp_path / "master", run / "model")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_adapters_are_merged_before_they_are_rounded(exportable, tmp_path):
    base = exportable(dtype=torch.bfloat16, chat=True)
    policy = Policy.load(base, "w4a16", lora_rank=2)
    for parameter in policy.parameters():
        parameter.detach().normal_(std=0.1)
    policy.stop_also_at([tiny.TURN])
    policy.save(tmp_path / "lora")

    posttrain.export(tmp_path / "lora", format="hf", quant="w4a16", out=tmp_path / "rounded")
    assert_holds(tiny.plain(tmp_path / "rounded"), policy)
    assert posttrain.export(tmp_path / "lora", format="hf", out=tmp_path / "merged").weights == "merged"
    merged, name = tiny.plain(tmp_path / "merged"), "model.layers.1.mlp.up_proj.weight"
    a, b = (policy.network.parameters()[f"{name}.lora_{side}"][0] for side in "AB")
    torch.testing.assert_close(merged.get_parameter(name), tiny.plain(base).get_parameter(name) + 2 * b @ a)
    assert merged.generation_config.eos_token_id == [tiny.END, tiny.TURN]
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tiny.CHAT_TEMPLATE


def test_generation_settings_that_transformers_would_not_save(tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    (folder / "generation_config.json").write_text('{"top_k": 5, "do_sample": false}')
    posttrain.export(folder, format="hf", out=tmp_path / "out")
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["top_k"] == 5
    assert len({each.stat().st_mode for each in (tmp_path / "out").iterdir()}) == 1


@pytest.mark.parametrize(
    ("family", "quant"), [("llama", "w4a16"), ("mistral", "w8a16"), ("qwen2", "w8a16"), ("qwen3", "w4a16")]
)
def test_transformers_decompresses_the_policys_weights(exportable, family, quant, tmp_path):
    posttrain.export(exportable(family), format="compressed-tensors", quant=quant, out=tmp_path)
    model, policy = tiny.plain(tmp_path), Policy.load(exportable(family), quant)
    [rollout] = policy.sample(["2 + 3 ="], max_new_tokens=6, ignore_eos=True)
    assert tiny.plain_logprobs(model, rollout).tolist() == pytest.approx(rollout.logprobs, abs=5e-3)
    assert_holds(model, policy)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_dequantizing_at_load(exportable, tmp_path):
    posttrain.export(exportable(), format="compressed-tensors", quant="w4a16", out=tmp_path)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    assert_holds(model, Policy.load(exportable(), "w4a16"))


def test_vllm_is_given_the_scales_unchanged(exportable, tmp_path):
    result = posttrain.export(exportable(), format="compressed-tensors", quant="w4a16", out=tmp_path)
    stored, layer = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.down_proj"
    scales, words = stored[f"{layer}.weight_scale"], stored[f"{layer}.weight_packed"]
    assert scales.shape == (64, 3) and torch.equal(scales.half().float(), scales)
    assert (words.dtype, words.shape) == (torch.int32, (64, 12))
    assert scales.min() < 0 < scales.max()
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"
    assert "negative scales" in result.notes[-1]
