"""Qwen's images, against plain `transformers`."""

from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessorPil

import posttrain
from posttrain import Policy
from posttrain.model.grids import GRID_FAMILIES
from tests import tiny, tiny_vision

IMAGES = [Image.radial_gradient("L").resize(size).convert("RGB") for size in ((40, 16), (16, 24))]
PARTS = [
    {"type": "image", "image": IMAGES[0]},
    {"type": "text", "text": "or"},
    {"type": "image", "image": IMAGES[1]},
]


def plain_logprobs(model, folder, rollout):
    ids = torch.tensor([[*rollout.prompt_ids, *rollout.token_ids]])
    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)(IMAGES, return_tensors="pt")
    given = ids.masked_fill(ids < 0, model.config.image_token_id)
    logits = model(given, mm_token_type_ids=(ids < 0).long(), **pixels).logits[
        0, len(rollout.prompt_ids) - 1 : -1
    ]
    return logits.log_softmax(1).gather(1, torch.tensor(rollout.token_ids)[:, None])[:, 0]


@pytest.mark.parametrize("family", sorted(GRID_FAMILIES))
def test_two_images_are_placed_as_in_transformers(family, tmp_path):
    folder = tiny_vision.save_grid_model(tmp_path, family)
    policy, plain = Policy.load(folder, "none"), AutoModelForImageTextToText.from_pretrained(folder)
    prompts = [[{"role": "user", "content": PARTS}], "No image"]
    rollouts = policy.sample(prompts, n=2, max_new_tokens=6, stop_ids=[plain.config.image_token_id])
    assert [each.tolist() for each in policy.logprobs(rollouts)] == [each.logprobs for each in rollouts]

    # In a later turn of a conversation, an image is among the response's ids.
    whole = rollouts[0]
    given = len(whole.prompt_ids) - 20
    mask = bytes(20) + b"\1" * len(whole.token_ids)
    later = replace(
        whole,
        prompt_ids=whole.prompt_ids[:given],
        token_ids=whole.prompt_ids[given:] + whole.token_ids,
        mask=mask,
    )
    [ours], theirs = policy.logprobs([later], grad=True), plain_logprobs(plain, folder, whole)
    assert min(later.token_ids) < 0 and ours.tolist() == whole.logprobs
    assert whole.logprobs == pytest.approx(theirs.tolist(), abs=1e-4)
    (ours.sum() + theirs.sum()).backward()
    decoders = (each.get_decoder().parameters() for each in (policy.network.model, plain))
    assert tiny.relative_error(*map(tiny.flat_gradient, decoders)) < 1e-3


def unequal(completions, **_):
    return [*range(len(completions))]


def test_sft_trains_the_tower_and_rl_is_exact(jsonl, tmp_path):
    folder = tiny_vision.save_grid_model(tmp_path / "model", "qwen3_vl")
    IMAGES[0].save(tmp_path / "a.png")
    data = jsonl([{"image": "a.png", "question": "What?", "answer": "A ring"}])
    posttrain.sft(model=folder, data=data, out=tmp_path / "sft", steps=1, vision_lr=0.01)
    before, after = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "sft" / "model"))
    assert not any(torch.equal(before[name], after[name]) for name in before if "merger" in name)
    sizes = {"steps": 2, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 5}
    posttrain.rl(
        model=tmp_path / "sft", data=data, reward=f"{__file__}:unequal", out=tmp_path / "rl", **sizes
    )
    lines = tiny.lines_of(tmp_path / "rl" / "metrics.jsonl")
    assert [(line["mismatch_max"], line["updates"]) for line in lines] == [(0, 1)] * 2


def test_with_a_teacher_it_is_a_text_model(jsonl, tmp_path):
    folder = tiny_vision.save_grid_model(tmp_path / "model", "qwen3_5")
    job = {"model": folder, "teacher": folder, "data": jsonl([{"prompt": "Hi"}]), "max_new_tokens": 3}
    assert posttrain.distill(**job, steps=1, out=tmp_path / "run").steps == 1


def test_a_loaded_model_with_only_its_tokenizer_is_a_text_model(tmp_path):
    folder = tiny_vision.save_grid_model(tmp_path, "qwen3_5")
    model = AutoModelForImageTextToText.from_pretrained(folder)
    model.model.language_model.norm.weight.data += 1
    policy = Policy.load(model, "none", tokenizer=AutoTokenizer.from_pretrained(folder))
    [rollout] = policy.sample(["Hi"], max_new_tokens=4)
    assert rollout.logprobs == pytest.approx(tiny.plain_logprobs(model, rollout).tolist(), abs=1e-4)
