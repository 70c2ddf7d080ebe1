import pytest

from posttrain import Policy
from posttrain.learner import Learner
from posttrain.model import PackedBatch, network, patch, split_by_budget
from posttrain.sampler import ActivationAllocator, Rollout, SamplingParams
from tests import tiny

PROMPTS = [[1, 2, 3], [4] * 20, [5]]
SAMPLING = SamplingParams(n=3, max_new_tokens=10, temperature=0.8, stop_ids=frozenset(range(40)))


def sample_and_keep(policy, allocator):
    sequences = policy.sampler.generate(PROMPTS, SAMPLING, allocator)
    return [*map(policy.sampler.rollout, sequences)], [each.activation_rows for each in sequences]


def gradient(policy, rollouts, budget, kept=None):
    for parameter in policy.parameters():
        parameter.grad = None
    Learner(policy.network, policy.scheme, None, budget).backward(
        rollouts, lambda _, logprobs: logprobs.sum(), kept
    )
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
def test_the_samplers_tape_gives_the_same_gradient_with_no_forward_product(
    tiny_model, monkeypatch, family, quant
):
    policy = Policy.load(tiny_model(family), quant)
    allocator = ActivationAllocator(policy.network.activation_cache(200, policy.scheme))
    rollouts, rows = sample_and_keep(policy, allocator)
    computed = gradient(policy, rollouts, 30)
    for matrix in set(policy.network.matrices) - {policy.network.head}:
        monkeypatch.setattr(matrix, "forward", None)
    monkeypatch.setattr(policy.network.backend, "attend", None)
    monkeypatch.setattr(patch.FusedDecoderLayer, "_in_one_call", None)
    replayed = gradient(policy, rollouts, 30, (allocator.activation_cache, rows))
    assert tiny.relative_error(replayed, computed) < (
        1e-12 if quant == "none" else 2e-2
    )  # a8 rounds the head's input anew


def test_a_short_tape_keeps_whole_groups(tiny_model):
    policy = Policy.load(tiny_model())
    allocator = ActivationAllocator(policy.network.activation_cache(60, policy.scheme))
    rollouts, rows = sample_and_keep(policy, allocator)
    assert [each is not None for each in rows] == [True] * 3 + [False] * 3 + [True] * 3
    replayed = gradient(policy, rollouts[6:], 99, (allocator.activation_cache, rows[6:]))
    assert tiny.relative_error(replayed, gradient(policy, rollouts[6:], 99)) < 1e-3


def test_packing_shares_prompts_and_pads_nothing():
    examples = [
        Rollout(p, t, [], "", "stop", 1, 0) for p, t in [([1, 2], [3, 4, 5]), ([1, 2], [6]), ([7], [8, 9])]
    ]
    batch = PackedBatch(examples)
    assert batch.tokens.tolist() == [1, 2, 3, 4, 7, 8]
    assert batch.tokens[batch.logit_indices].tolist() == [2, 3, 4, 2, 7, 8]
    assert batch.targets.tolist() == [3, 4, 5, 6, 8, 9]
    assert list(split_by_budget(examples, 4)) == [slice(0, 2), slice(2, 3)]
