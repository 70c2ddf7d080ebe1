"""The manual's table of families, and whole commands on the families that differ most from Llama."""

import json
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

import posttrain
from posttrain import Policy, UserError
from posttrain.exporting import folders, gguf_families
from posttrain.model import ops, patch, verify, vision
from tests import tiny, tiny_vision
from tests.exporting.models import WHOLE_GROUPS

UNUSUAL = ["gemma4_text", "lfm2", "qwen3_5_text"]
CHATS = [{"prompt": f"Say {n}.", "completion": f"It is {n}" + "!" * n} for n in range(4)]
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_VIT = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma3": ("gemma3_text", _VIT | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4_text", _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "mistral3": ("mistral", _VIT | {"model_type": "pixtral", "image_size": 28, "patch_size": 14}),
}


def test_the_manuals_table_is_true():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    rows = [line.split("|")[2:6] for line in page.splitlines() if re.match(r"\|[^|]+\| `\w+`", line)]

    def marked(column, word):
        return {name for row in rows if word in row[column] for name in re.findall(r"`(\w+)`", row[0])}

    assert marked(1, "Tested") == verify.TESTED_FAMILIES
    assert marked(2, "Yes") == gguf_families.FAMILIES.keys()
    assert marked(3, "Yes") == set(folders._COMPRESSED_FAMILIES)
    assert all(f"`{name}`" in page for name in vision.TEXT_ONLY_FAMILIES)


def unequal(completions, **_):
    return [*range(len(completions))]


@pytest.mark.parametrize("family", UNUSUAL)
def test_a_long_sequence_is_transformers(tiny_model, family):
    policy, plain = Policy.load(tiny_model(family), "none"), tiny.plain(tiny_model(family))
    rollouts = policy.sample(
        ["More than a chunk of the delta rule. " * 3], n=2, max_new_tokens=70, ignore_eos=True
    )
    ours, theirs = (
        policy.logprobs(rollouts, grad=True),
        [tiny.plain_logprobs(plain, each) for each in rollouts],
    )
    assert [each.tolist() for each in ours] == [each.logprobs for each in rollouts]
    assert_close(ours, theirs, rtol=0, atol=1e-3)
    for logprobs in (ours, theirs):
        torch.cat(logprobs).sum().backward()
    assert tiny.relative_error(*(tiny.flat_gradient(each.parameters()) for each in (policy, plain))) < 1e-3


@pytest.mark.parametrize("family", UNUSUAL)
def test_kept_activations_give_the_gradient_of_a_fresh_pass(tiny_model, family):
    gradients = []
    for kept, checkpointing in ((1000, False), (0, True)):
        policy = Policy.load(tiny_model(family))
        policy.gradient_checkpointing = checkpointing
        with policy.keeping_activations(kept):
            rollouts = policy.sample(["One prompt", "And another"], n=3, max_new_tokens=9)
            assert policy.has_activations(rollouts[0]) == bool(kept)
            policy.backward(rollouts)
        gradients.append(tiny.flat_gradient(policy.parameters()))
    assert tiny.relative_error(*gradients) < 5e-3


@pytest.mark.parametrize("family", UNUSUAL)
def test_it_is_scored_tuned_and_trained_at_four_bits(tiny_model, jsonl, tmp_path, family):
    model, data = tiny_model(family, dtype=torch.bfloat16), jsonl(CHATS)
    posttrain.score(model=model, data=data, out=tmp_path / "scores")
    assert all(line["nuclear_norm"] > 0 for line in tiny.lines_of(tmp_path / "scores" / "scores.jsonl"))
    posttrain.sft(model=model, data=data, out=tmp_path / "sft", steps=1, lora_rank=2)
    sizes = {
        "steps": 2,
        "prompts_per_step": 2,
        "group_size": 2,
        "max_new_tokens": 5,
        "calibration_tokens": 60,
    }
    job = {"model": tmp_path / "sft", "data": data, "reward": f"{__file__}:unequal", "quant": "w4a8"}
    posttrain.rl(**job, **sizes, out=tmp_path / "rl")
    lines = tiny.lines_of(tmp_path / "rl" / "metrics.jsonl")
    assert [(line["mismatch_max"], line["updates"]) for line in lines] == [(0, 1)] * 2


def with_a_tower(folder, family, **changes):
    text_family, tower = TOWERS[family]
    text = AutoConfig.from_pretrained(
        tiny.save(folder, text_family, chat=True, pad_token_id=tiny.END, **changes)
    )
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=tower)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    processor = {"processor_class": "PixtralProcessor", "image_processor_type": "PixtralImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.mark.parametrize("family", TOWERS)
def test_a_multimodal_checkpoint_trains_on_text_and_keeps_its_tower(family, jsonl, tmp_path, monkeypatch):
    def no_torchvision(*_):
        raise ImportError

    monkeypatch.setattr(vision.ImageStore, "load", no_torchvision)
    folder = with_a_tower(tmp_path / "model", family)
    job = {"model": folder, "steps": 1, "lr": 0.01, "weight_decay": 0.1}
    saved = Path(posttrain.sft(**job, data=jsonl(CHATS), out=tmp_path / "run").model)
    before, after = (load_file(each / "model.safetensors") for each in (folder, saved))
    changed = {name for name in before if not torch.equal(before[name].float(), after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert (saved / "preprocessor_config.json").read_text() == (
        folder / "preprocessor_config.json"
    ).read_text()

    [rollout] = (policy := Policy.load(saved, "none")).sample(["A prompt"], max_new_tokens=9)
    expected = tiny.plain_logprobs(AutoModelForImageTextToText.from_pretrained(saved), rollout)
    assert policy.exact and rollout.logprobs == pytest.approx(expected.tolist(), abs=1e-3)

    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match=r"cannot yet give images|torchvision"):
        posttrain.sft(**job, data=jsonl([CHATS[0] | {"image": "a.png"}]), out=tmp_path / "images")


def test_the_text_of_a_multimodal_checkpoint_is_exported(tmp_path):
    shape = WHOLE_GROUPS | {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    folder = tiny_vision.save_grid_model(tmp_path / "model", "qwen3_5", **shape)
    result = posttrain.export(folder, format="gguf", quant="w4a8", out=tmp_path / "m.gguf")
    assert "takes no images" in " ".join(result.notes) and b"visual" not in Path(result.out).read_bytes()


def test_a_state_that_has_no_kernel_is_named(tiny_model):
    with pytest.raises(UserError, match="MambaMixer layers carry a state"):
        Policy.load(tiny_model("mamba"))


def test_the_load_check_finds_a_wrong_gradient(tiny_model, monkeypatch):
    take = ops.take
    monkeypatch.setattr(ops, "take", lambda rows, at: take(2 * rows - rows.detach(), at))
    with pytest.raises(UserError, match="its gradients differ"):
        Policy.load(tiny_model("olmo2", dtype=torch.bfloat16))


def test_the_load_check_finds_a_long_window_that_is_ignored(tiny_model, monkeypatch):
    folder, shape = tiny_model("phi3", sliding_window=200), patch.Attention
    assert Policy.load(folder).exact
    monkeypatch.setattr(patch, "Attention", lambda width, window, *rest: shape(width, 0, *rest))
    with pytest.raises(UserError, match="log-probabilities differ"):
        Policy.load(folder)
