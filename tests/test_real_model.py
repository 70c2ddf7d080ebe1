"""SmolLM2-135M itself, which these tests download."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

import posttrain
from posttrain.data import load_problems
from posttrain.model import KVCache, PackedBatch
from tests import tiny

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = [
    "Question: Sam has 9 coins and loses 4. How many are left?\nAnswer:",
    "The Moon is",
    "def mean(values):",
]


@pytest.fixture(scope="module")
def plain():
    return tiny.plain(MODEL)


def sample(policy):
    rollouts = policy.sample(PROMPTS, n=4, max_new_tokens=48)
    assert [each.tolist() for each in policy.logprobs(rollouts)] == [each.logprobs for each in rollouts]
    return rollouts


def test_full_precision_is_transformers(plain):
    policy = posttrain.Policy.load(MODEL, "none")
    rollouts = sample(policy)[::4]
    ours = torch.cat(policy.logprobs(rollouts, grad=True))
    theirs = torch.cat([tiny.plain_logprobs(plain, each) for each in rollouts])
    assert (ours - theirs).abs().max() < 1e-3
    ours.sum().backward()
    theirs.sum().backward()
    assert (
        tiny.relative_error(tiny.flat_gradient(policy.parameters()), tiny.flat_gradient(plain.parameters()))
        < 1e-3
    )


@torch.no_grad()
def test_eight_bit_weights_stay_close(plain):
    policy, divergences = posttrain.Policy.load(MODEL, "w8a16"), []
    for rollout in sample(policy):
        batch = PackedBatch([rollout])
        logits = policy.network.next_logits(
            batch.tokens, batch.slot_mapping, batch.logit_indices, policy.scheme, KVCache(batch.slots)
        )
        ours, theirs = logits.log_softmax(1), tiny.plain_logits(plain, rollout).log_softmax(1)
        divergences.append((ours.exp() * (ours - theirs)).sum(1))
    print(f"\nKL a token: {torch.cat(divergences).mean():.2e}")
    assert torch.cat(divergences).mean() < 2e-3


@pytest.mark.parametrize("quant", ["w8a16", "w4a16", "w8a8", "w4a8"])
def test_the_integer_backward_pass_follows_fp32(quant):
    policy = posttrain.Policy.load(MODEL, quant)
    rollouts, gradients = sample(policy), []
    for integer in (True, False):
        policy.scheme = replace(policy.scheme, integer_backward=integer)
        scored = policy.logprobs(rollouts, grad=True)
        sum((index % 4 - 1.5) * each.mean() for index, each in enumerate(scored)).backward()
        gradients.append([parameter.grad.flatten() for parameter in policy.parameters()])
        for parameter in policy.parameters():
            parameter.grad = None
    worst = min(torch.cosine_similarity(a.double(), b.double(), 0) for a, b in zip(*gradients, strict=True))
    print(f"\n{quant}: the lowest cosine of any tensor is {worst:.6f}")
    assert worst > 0.999


def test_a_short_demo_learns_and_transformers_confirms_it(plain, tmp_path):
    shortened = {"steps": 18, "prompts_per_step": 4, "limit": 100, "lr": 1.5e-5, "eval_limit": 100}
    result = posttrain.rl(config="examples/demo.toml", out=tmp_path, **shortened)
    assert result.mismatch_max == 0 and result.held_out.change >= 0.1

    problems = load_problems("builtin:arithmetic", split="test").problems[:100]
    tokenizer = AutoTokenizer.from_pretrained(result.model, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer([each.prompt for each in problems], padding=True, return_tensors="pt")

    def accuracy(model):
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs.input_ids.shape[1] :]
        texts = [text.partition("\n")[0] for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
        return sum(
            posttrain.grade(text, each.answer).correct for text, each in zip(texts, problems, strict=True)
        ) / len(texts)

    before, after = accuracy(plain), accuracy(tiny.plain(result.model))
    print(f"\n{result}\nIn plain transformers: {before:.1%} before, {after:.1%} after")
    assert after - before >= 0.1
