"""Whole models and whole commands on the Triton kernels."""

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import posttrain
from posttrain import Policy
from posttrain.quant import SCHEMES
from tests import tiny

pytestmark = pytest.mark.slow
card = pytest.mark.card

PROMPTS = [
    "What is 2 + 3?",
    "A",
    "A much longer prompt, which crosses a whole block of keys in the cache. " * 2,
]
CHATS = [{"instruction": f"Say {n}.", "output": f"It is {n}" + "!" * n} for n in range(8)]


def assert_exact(policy, rollouts):
    assert [each.tolist() for each in policy.logprobs(rollouts)] == [each.logprobs for each in rollouts]


def assert_is_transformers(policy, folder, rollouts, tolerance):
    plain = tiny.plain(folder)
    ours, theirs = (
        policy.logprobs(rollouts, grad=True),
        [tiny.plain_logprobs(plain, each) for each in rollouts],
    )
    assert_close(ours, theirs, rtol=0, atol=3 * tolerance)
    for logprobs in (ours, theirs):
        torch.cat(logprobs).sum().backward()
    gradients = (tiny.flat_gradient(each.parameters()) for each in (policy, plain))
    assert tiny.relative_error(*gradients) < tolerance


def test_a_small_model_is_exact_and_close_to_transformers(tiny_model):
    folder = tiny_model("qwen3", num_hidden_layers=1, intermediate_size=32)
    policy = Policy.load(folder)
    rollouts = policy.sample(PROMPTS[:1], n=2, max_new_tokens=2)
    assert policy.exact and policy.backend.startswith("triton")
    assert_is_transformers(policy, folder, rollouts, tolerance=0.05)


@card
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_full_precision_is_transformers(tiny_model, family, caplog):
    policy = Policy.load(tiny_model(family), "none")
    rollouts = policy.sample(PROMPTS, n=2, max_new_tokens=12, temperature=0.8)
    assert_exact(policy, rollouts)
    assert_is_transformers(policy, tiny_model(family), rollouts, tolerance=2e-4)
    assert "CUDA graphs" not in caplog.text


@card
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("quant", SCHEMES)
def test_a_rollout_is_the_same_alone_in_a_batch_and_in_the_learner(tiny_model, triton_backend, family, quant):
    if quant == "fp8" and not triton_backend.has_fp8:
        pytest.skip("this card has no FP8")
    policy = Policy.load(tiny_model(family), quant)
    options = {"n": 30, "max_new_tokens": 40, "stop_ids": range(10), "top_p": 0.95}
    together = policy.sample(PROMPTS, **options)
    assert policy.exact
    assert_exact(policy, together[::-1])
    assert together == [each for prompt in PROMPTS for each in policy.sample([prompt], **options)]


@card
def test_graphs_see_changed_weights(tiny_model, tmp_path):
    policy = Policy.load(tiny_model())
    before = policy.sample(PROMPTS, max_new_tokens=8)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.mul_(1.5)
    policy.save(tmp_path)
    assert (
        before
        != policy.sample(PROMPTS, max_new_tokens=8)
        == Policy.load(tmp_path).sample(PROMPTS, max_new_tokens=8)
    )


@card
def test_a_sampler_that_frees_its_cache_gives_the_same_samples(tiny_model):
    policy = Policy.load(tiny_model())
    before = policy.sample(PROMPTS, max_new_tokens=8)
    policy.sampler.frees_cache = True
    assert [policy.sample(PROMPTS, max_new_tokens=8) for _ in range(2)] == [before, before]


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) / 4 for text in completions]


@card
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"quant": "w4a16", "lora_rank": 4, "lr": 0.03, "kl": 0.001}),
        ("llama", {"objective": "tbpo", "updates_per_rollout": 2, "optimizer": "muon"}),
        ("qwen3_moe", {"quant": "w8a8"}),
    ],
    ids=str,
)
def test_rl_learns_with_no_mismatch_and_resumes_to_the_same_bits(
    tiny_model, jsonl, tmp_path, family, options
):
    data = jsonl([{"question": f"Count to {n}.", "answer": "1"} for n in range(8)])
    job = {"model": tiny_model(family), "data": data, "reward": f"{__file__}:vowels", "lr": 0.003}
    job |= {"max_new_tokens": 12, "group_size": 16, **options}
    posttrain.rl(**job, out=tmp_path / "whole", steps=24)
    for steps in (9, 24):
        posttrain.rl(**job, out=tmp_path / "resumed", steps=steps)
    lines = tiny.lines_of(tmp_path / "whole" / "metrics.jsonl")
    assert {line["mismatch_max"] for line in lines} == {0.0}
    assert lines[-1]["reward"] > 2 * lines[0]["reward"]
    whole, resumed = (
        load_file(next((tmp_path / each / "model").glob("*.safetensors"))) for each in ("whole", "resumed")
    )
    assert_close(whole, resumed, rtol=0, atol=0)


@card
@pytest.mark.parametrize("joined", [False, True])
def test_it_learns_to_see(tiny_vlm, tiny_model, tiny_tower, jsonl, tmp_path, joined, caplog):
    for colour in ("red", "blue"):
        Image.new("RGB", (30, 20), colour).save(tmp_path / f"{colour}.png")
    data = jsonl(
        [{"image": f"{each}.png", "question": "Colour?", "answer": each} for each in ("red", "blue")]
    )
    job = {"model": tiny_vlm, "vision_lr": 1e-4}
    if joined:
        job = {"model": tiny_model(), "vision_tower": tiny_tower, "image_tokens": 4}
    posttrain.sft(
        **job, data=data, out=tmp_path / "run", steps=40, lr=0.003, schedule="constant", quant="w8a16"
    )
    assert posttrain.eval(model=tmp_path / "run", data=data, max_new_tokens=8).accuracy == 1
    assert "CUDA graphs" not in caplog.text


@card
def test_adapters_are_merged_when_a_run_is_loaded(tiny_model, jsonl, tmp_path):
    posttrain.sft(model=tiny_model(), data=jsonl(CHATS), out=tmp_path / "run", steps=2, lora_rank=4, lr=0.01)
    rollouts = (merged := Policy.load(tmp_path / "run", "none")).sample(PROMPTS, max_new_tokens=4)
    adapted = PeftModel.from_pretrained(tiny.plain(tiny_model()), tmp_path / "run/model", torch_device="cpu")
    expected = [tiny.plain_logprobs(adapted, each) for each in rollouts]
    assert_close(merged.logprobs(rollouts), expected, rtol=0, atol=1e-3)


@card
def test_sft_score_and_eval_agree_with_the_cpu(tiny_model, jsonl, tmp_path, monkeypatch):
    job, results = {"model": tiny_model(), "data": jsonl(CHATS)}, {}
    monkeypatch.delenv("POSTTRAIN_KERNELS")
    for device in ("cuda", "cpu"):
        out = tmp_path / device
        tuned = posttrain.sft(**job, eval_data=job["data"], out=out / "sft", steps=4, lr=0.001, device=device)
        posttrain.score(**job, metrics="spectrum,ifd", out=out / "scores", device=device)
        scores = tiny.lines_of(out / "scores" / "scores.jsonl")
        evaluated = posttrain.eval(
            model=out / "sft", data="builtin:arithmetic", limit=2, max_new_tokens=3, device=device
        )
        results[device] = [tuned.eval_loss, evaluated.accuracy]
        results[device] += [
            line[name] for line in scores for name in ("nuclear_norm", "effective_rank", "ifd")
        ]
    assert results["cuda"] == pytest.approx(results["cpu"], rel=2e-3)
