import pytest
import torch

from posttrain import Policy
from posttrain.data import Example
from posttrain.model import PackedBatch, network, patch, split_by_budget
from posttrain.sampler import Rollout, SamplingParams
from tests import tiny

PROMPTS = [[1, 2, 3], [4] * 20, [5]]
SAMPLING = SamplingParams(n=3, max_new_tokens=10, temperature=0.8, stop_ids=frozenset(range(40)))


def gradient(policy, rollouts, budget, loss=lambda _, logprobs: logprobs.sum()):
    for parameter in policy.parameters():
        parameter.grad = None
    policy.micro_batch_tokens = budget
    policy.backward(rollouts, loss)
    return tiny.flat_gradient(policy.parameters())


@pytest.mark.parametrize("budget", [1, 30, 1000])
def test_micro_batches_and_logit_chunks_add_up_to_autograds_gradient(tiny_model, monkeypatch, budget):
    policy, plain = Policy.load(tiny_model(), "none"), tiny.plain(tiny_model())
    rollouts = policy.sampler.sample(PROMPTS, SAMPLING)
    sum(tiny.plain_logprobs(plain, each).sum() for each in rollouts).backward()
    rows, forward = [], policy.network.head.forward
    monkeypatch.setattr(network, "logit_rows", lambda vocabulary, backend: 7)
    monkeypatch.setattr(
        policy.network.head, "forward", lambda x, *rest: rows.append(len(x)) or forward(x, *rest)
    )
    assert (
        tiny.relative_error(gradient(policy, rollouts, budget), tiny.flat_gradient(plain.parameters())) < 1e-5
    )
    assert max(rows) == 7


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "granitemoe"])
@pytest.mark.parametrize("quant", ["none", "w4a8"])
def test_kept_activations_give_the_same_gradient_with_no_forward_product(
    tiny_model, monkeypatch, family, quant
):
    policy = Policy.load(tiny_model(family), quant)
    computed = gradient(policy, policy.generate(PROMPTS, SAMPLING), 30)

    def loss(rollouts, logprobs):
        assert logprobs.tolist() == [value for each in rollouts for value in each.logprobs]
        return logprobs.sum()

    with policy.keeping_activations(200):
        rollouts = policy.generate(PROMPTS, SAMPLING)
        for matrix in set(policy.network.matrices) - {policy.network.head}:
            monkeypatch.setattr(matrix, "forward", None)
        monkeypatch.setattr(policy.network.backend, "attend", None)
        monkeypatch.setattr(patch.FusedDecoderLayer, "_in_one_call", None)
        replayed = gradient(policy, rollouts, 30, loss)
    # At eight bits, the head's input is rounded anew.
    assert tiny.relative_error(replayed, computed) < (1e-12 if quant == "none" else 2e-2)


def test_a_small_activation_cache_keeps_whole_groups_and_forgets_them_after_its_block(tiny_model):
    policy = Policy.load(tiny_model())
    with policy.keeping_activations(60):
        rollouts = policy.generate(PROMPTS, SAMPLING)
        assert [*map(policy.has_activations, rollouts)] == [True] * 3 + [False] * 3 + [True] * 3
        replayed = gradient(policy, rollouts, 99)
    assert not any(map(policy.has_activations, rollouts))
    assert tiny.relative_error(replayed, gradient(policy, rollouts, 99)) < 1e-3


@pytest.mark.parametrize("checkpointing", [False, True])
def test_masks_and_advantages_weigh_each_token_as_in_plain_transformers(tiny_model, checkpointing):
    policy, plain = Policy.load(tiny_model(), "none"), tiny.plain(tiny_model())
    policy.gradient_checkpointing = checkpointing
    example = Example([1, 2], [3, 4, 5, 6], mask=bytes([1, 0, 1, 1]), advantages=[2.0, 9.0, -1.0, 0.5])
    (-tiny.plain_logprobs(plain, example) @ torch.tensor([2, 0, -1, 0.5])).backward()
    for loss in (None, lambda _, logprobs: -logprobs @ torch.tensor([2, -1, 0.5])):
        ours = gradient(policy, [example], 99, loss)
        assert tiny.relative_error(ours, tiny.flat_gradient(plain.parameters())) < 1e-5


def test_packing_shares_prompts_and_pads_nothing():
    examples = [
        Rollout(p, t, [], "", "stop", 1, 0) for p, t in [([1, 2], [3, 4, 5]), ([1, 2], [6]), ([7], [8, 9])]
    ]
    batch = PackedBatch(examples)
    assert batch.tokens.tolist() == [1, 2, 3, 4, 7, 8]
    assert batch.tokens[batch.logit_indices].tolist() == [2, 3, 4, 2, 7, 8]
    assert batch.targets.tolist() == [3, 4, 5, 6, 8, 9]
    assert list(split_by_budget(examples, 4)) == [slice(0, 2), slice(2, 3)]
