"""The two promises of a policy: it is the model that `transformers` computes, and it agrees with itself."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM
from torch.testing import assert_close

from posttrain import Policy, UserError
from posttrain.kernels import choice
from posttrain.kernels.reference import quantize_weights
from posttrain.model import patch, verify
from posttrain.quant import CPU_SCHEMES
from tests import tiny

PROMPTS = ["What is 2 + 3?", "A", "A much longer prompt, which crosses two blocks of the cache."]


def sample(policy, **options):
    return policy.sample(PROMPTS, **{"n": 2, "max_new_tokens": 12, "temperature": 0.8} | options)


def assert_exact(policy, rollouts):
    assert [each.tolist() for each in policy.logprobs(rollouts)] == [each.logprobs for each in rollouts]


def weighted_sum(logprobs):
    return sum((each * torch.linspace(-1, 2, len(each))).sum() for each in logprobs)


def test_every_listed_family_is_tested():
    assert set(tiny.FAMILIES) == verify.TESTED_FAMILIES


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_full_precision_is_transformers(tiny_model, family):
    policy, plain = Policy.load(tiny_model(family), "none"), tiny.plain(tiny_model(family))
    rollouts = sample(policy)
    assert_exact(policy, rollouts)
    ours, theirs = (
        policy.logprobs(rollouts, grad=True),
        [tiny.plain_logprobs(plain, each) for each in rollouts],
    )
    assert_close(ours, theirs, rtol=0, atol=1e-4)
    weighted_sum(ours).backward()
    weighted_sum(theirs).backward()
    for mine, (name, other) in zip(policy.parameters(), plain.named_parameters(), strict=True):
        # The gradient of a decay is a running sum of terms that nearly cancel.
        tolerance = 1e-3 if name.endswith(("A_log", "dt_bias")) else 1e-4
        assert (mine.grad - other.grad).norm() < tolerance * other.grad.norm() + 1e-5, name


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("quant", ["w8a16", "w4a16", "w8a8", "w4a8"])
def test_sampler_and_learner_give_the_same_bits(tiny_model, family, quant):
    policy = Policy.load(tiny_model(family), quant)
    assert policy.exact
    assert_exact(policy, sample(policy)[::-1])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(("quant", "bits"), [("w8a16", 8), ("w4a16", 4)])
def test_gradients_pass_straight_through_the_quantized_weights(tiny_model, family, quant, bits):
    folder = tiny_model(family, tie_word_embeddings=False)
    policy, plain = Policy.load(folder, quant), tiny.plain(folder)
    for name, parameter in plain.named_parameters():
        if "proj" in name or "lm_head" in name:
            rounded = quantize_weights(parameter.data.flatten(0, -2), 8 if "lm_head" in name else bits)
            parameter.data = rounded.view_as(parameter)
    rollouts = sample(policy)
    weighted_sum(policy.logprobs(rollouts, grad=True)).backward()
    weighted_sum([tiny.plain_logprobs(plain, each) for each in rollouts]).backward()
    assert (
        tiny.relative_error(tiny.flat_gradient(policy.parameters()), tiny.flat_gradient(plain.parameters()))
        < 5e-3
    )


@pytest.mark.parametrize("quant", CPU_SCHEMES)
def test_a_rollout_is_the_same_alone_or_in_any_batch(tiny_model, threads, quant):
    families = {"w4a8": "granitemoe", "w4a16": "qwen3_5_text", "w8a8": "lfm2"}
    policy = Policy.load(tiny_model(families.get(quant, "llama")), quant)

    @settings(max_examples=6)
    @given(
        st.lists(st.text("ab 1", min_size=1, max_size=40), min_size=1, max_size=4, unique=True),
        st.integers(1, 7),
        st.integers(1, 200),
    )
    def holds(prompts, batch, slots):
        options = {"n": 3, "max_new_tokens": 20, "stop_ids": range(30), "seed": 5}
        threads(2)
        policy.sampler.batch, policy.sampler.cache_slots = batch, slots
        together = policy.sample(prompts, **options)
        threads(1)
        policy.sampler.batch, policy.sampler.cache_slots = 64, 4096
        assert together == [each for prompt in prompts for each in policy.sample([prompt], **options)]
        assert_exact(policy, together)

    holds()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_fused_layer_gives_the_bits_of_a_plain_one(tiny_model, monkeypatch, family):
    with_fusion = Policy.load(tiny_model(family), "w8a8")
    monkeypatch.setattr(patch, "FUSED_LAYERS", set())
    without = Policy.load(tiny_model(family), "w8a8")
    assert len(without.network.matrices) > len(with_fusion.network.matrices)
    assert sample(with_fusion) == sample(without)


def test_the_reference_back_end_runs_a_model_and_says_so(tiny_model, monkeypatch, caplog):
    rollouts = sample(Policy.load(tiny_model()), max_new_tokens=4)
    monkeypatch.setenv("POSTTRAIN_KERNELS", "reference")
    choice._choose.cache_clear()  # it warns only once
    policy = Policy.load(tiny_model())
    assert (policy.backend, "many times slower" in caplog.text) == ("reference", True)
    assert_close(
        policy.logprobs(rollouts), [torch.tensor(each.logprobs) for each in rollouts], rtol=0, atol=5e-3
    )


def test_the_sampler_sees_changed_weights_and_the_tied_head(tiny_model, tmp_path):
    policy = Policy.load(tiny_model())
    before = sample(policy)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.mul_(1.5)
    policy.save(tmp_path)
    assert before != sample(policy) == sample(Policy.load(tmp_path))


@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoe", "qwen3_moe"])
def test_lora_is_exact_and_is_what_peft_loads(tiny_model, tmp_path, family):
    policy = Policy.load(tiny_model(family, dtype=torch.bfloat16), "none", lora_rank=3)
    base = [each.clone() for each in policy.network.model.parameters()]
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.normal_(std=0.1)
    rollouts = sample(policy)
    assert_exact(policy, rollouts)
    policy.save(tmp_path)
    adapted = AutoPeftModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, is_trainable=True
    ).eval()
    ours, theirs = (
        policy.logprobs(rollouts, grad=True),
        [tiny.plain_logprobs(adapted, each) for each in rollouts],
    )
    assert_close(ours, theirs, rtol=0, atol=1e-4)

    weighted_sum(ours).backward()
    weighted_sum(theirs).backward()
    their_gradient = tiny.flat_gradient(each for each in adapted.parameters() if each.requires_grad)
    assert_close(
        tiny.flat_gradient(policy.parameters()).sort().values,
        their_gradient.sort().values,
        rtol=1e-3,
        atol=1e-3,
    )
    assert all(map(torch.equal, base, policy.network.model.parameters()))
    assert sample(Policy.load(tmp_path, "none", lora_rank=3)) == rollouts
    assert_close(
        Policy.load(tmp_path, "none").logprobs(rollouts),
        [each.detach() for each in theirs],
        rtol=0,
        atol=1e-4,
    )
    with pytest.raises(UserError, match="--lora-rank 3"):
        Policy.load(tmp_path, lora_rank=4)


def test_a_family_that_we_never_listed_runs(tiny_model):
    folder = tiny_model("olmo2")
    policy = Policy.load(folder, "none")
    rollout = sample(policy)[-1]
    assert_close(
        torch.tensor(rollout.logprobs),
        tiny.plain_logprobs(tiny.plain(folder), rollout).detach(),
        rtol=0,
        atol=1e-4,
    )


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_family_that_we_would_compute_wrongly_is_refused(tiny_model, family):
    with pytest.raises(UserError, match=f"cannot run .* a {family} model"):
        Policy.load(tiny_model(family, num_key_value_heads=4))


def test_unquantized_matrices_are_listed(tiny_model, caplog):
    with caplog.at_level("INFO"):
        Policy.load(tiny_model("mixtral"))
    assert "2 matrices stay in fp32: model.layers.*.mlp.gate.weight" in caplog.text


def test_rollouts_are_plain_records(tiny_model):
    policy = Policy.load(tiny_model(chat=True))
    [rollout] = policy.sample([[{"role": "user", "content": "Hi"}]], max_new_tokens=3)
    assert pickle.loads(pickle.dumps(rollout)) == rollout
    assert policy.tokenizer.decode(rollout.prompt_ids, special=True) == "user: Hi<turn>assistant:"
    assert policy.logprobs([rollout])[0].dtype == torch.float32
    assert (policy.sample([]), policy.logprobs([])) == ([], [])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "list of prompts"),
        (["a", ""], {}, r"prompts\[1\]: .*the prompt is empty"),
        (["a" * 250], {"max_new_tokens": 7}, "Lower --max-new-tokens to 6"),
        ([[{"role": "user", "content": "a"}]], {}, "no chat template"),
        ([["a"]], {}, "list of messages"),
        (["a"], {"n": 0, "temperature": -1}, "n must be .*; temperature must be"),
    ],
)
def test_bad_requests_say_what_to_do(tiny_model, prompts, options, message):
    with pytest.raises(UserError, match=message):
        Policy.load(tiny_model()).sample(prompts, **{"max_new_tokens": 2} | options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_text("version https"), "header"),
        (lambda folder: [each.unlink() for each in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "lack 9 weights"),
        (lambda folder: edit_config(folder, model_type="vit"), "not a causal language model"),
        (
            lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}),
            "already quantized",
        ),
        (lambda folder: folder.rename(f"{folder}s"), "there is no folder .*did you mean .*models"),
    ],
)
def test_a_damaged_model_is_named(tiny_model, tmp_path, damage, message):
    folder = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    damage(folder)
    with pytest.raises(UserError, match=message):
        Policy.load(folder)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
