import pytest
import torch
from peft import PeftModel

import posttrain
from posttrain import Policy, UserError
from posttrain.model import ModelSource
from tests import tiny
from tests.exporting.models import WHOLE_GROUPS

PROMPTS = ["One, two,", "A longer prompt than that"]


def adapted(model, quant):
    policy = Policy.load(model, quant, lora_rank=3, lora_base="packed")
    with torch.no_grad():
        for seed, parameter in enumerate(policy.parameters()):
            parameter.copy_(0.1 * tiny.random(*parameter.shape, seed=seed))
    return policy


@pytest.mark.parametrize("quant", ["w8a16", "w4a16", "w8a8", "w4a8"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3_moe"])
def test_it_is_exact_and_holds_no_base(tiny_model, family, quant):
    policy = adapted(tiny_model(family, dtype=torch.bfloat16), quant)
    rollouts = policy.sample(PROMPTS, n=2, max_new_tokens=6)
    assert [each.tolist() for each in policy.logprobs(rollouts[::-1])] == [r.logprobs for r in rollouts[::-1]]
    body = [
        weight for matrix in policy.network.matrices if matrix.role == "body" for weight in matrix.weights
    ]
    assert {each.parameter.untyped_storage().nbytes() for each in body} == {4}
    assert policy.network.model.get_input_embeddings().weight.dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_it_is_peft_on_the_rounded_base(tiny_model, tmp_path, family):
    model = tiny_model(family, tie_word_embeddings=False)
    policy = adapted(model, "w4a16")
    policy.save(tmp_path / "adapter")
    posttrain.export(model, format="hf", quant="w4a16", out=tmp_path / "base")
    plain = PeftModel.from_pretrained(tiny.plain(tmp_path / "base"), tmp_path / "adapter", is_trainable=True)
    rollouts = policy.sample(PROMPTS, max_new_tokens=8)
    ours = torch.cat(policy.logprobs(rollouts, grad=True))
    theirs = torch.cat([tiny.plain_logprobs(plain, each) for each in rollouts])
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)
    (ours.sum() + theirs.sum()).backward()
    expected = tiny.flat_gradient(each for each in plain.parameters() if each.requires_grad)
    assert tiny.relative_error(tiny.flat_gradient(policy.parameters()), expected) < 0.02


def test_a_saved_run_is_the_same_policy_everywhere(jobs, tiny_model):
    model = tiny_model(**WHOLE_GROUPS, tie_word_embeddings=False)
    packed = {"quant": "w4a16", "lora_rank": 2, "lora_base": "packed", "lr": 0.02}
    run = posttrain.sft(**jobs.sft("run", model=model, **packed)).out
    [rollout] = Policy.load(run, "w4a16").sample(PROMPTS[:1], max_new_tokens=8)
    assert Policy(ModelSource(run), "w4a16", frozen=True).logprobs([rollout])[0].tolist() == rollout.logprobs
    posttrain.export(run, format="hf", weights="dequantized", out=jobs.folder / "hf")
    merged = tiny.plain_logprobs(tiny.plain(jobs.folder / "hf"), rollout)
    assert merged.tolist() == pytest.approx(rollout.logprobs, abs=0.02)
    assert Policy.load(model, "w4a16").logprobs([rollout])[0].tolist() != pytest.approx(
        rollout.logprobs, abs=0.1
    )


@pytest.mark.parametrize("quant", ["w4a8", "none"])
@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma2", "gpt2"])
def test_a_frozen_policy_gives_the_same_bits(tiny_model, family, quant):
    model = tiny_model(family, dtype=torch.bfloat16)
    frozen = Policy(ModelSource(model), quant, frozen=True)
    assert frozen.sample(PROMPTS, max_new_tokens=5) == Policy.load(model, quant).sample(
        PROMPTS, max_new_tokens=5
    )


def test_a_run_that_does_not_fit_names_the_flag(jobs):
    with pytest.raises(UserError, match="--lora-base packed"):
        posttrain.rl(**jobs.rl("run", memory_gb=0.1))
