"""`add` and `step`: requests that arrive at any time, and sequences that pause and are given tokens."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from posttrain import Policy, UserError
from posttrain.model import PackedBatch
from posttrain.policy import per_token
from posttrain.quant import SCHEMES
from posttrain.sampler import ActivationAllocator, Request, SamplingParams
from tests import tiny

TURNS = SamplingParams(n=3, max_new_tokens=48, temperature=0.8, stop_ids=frozenset(range(40)))
REQUESTS = [
    Request([1, 2, 3], TURNS, pauses=True),
    Request([4] * 20, replace(TURNS, top_k=200, temperature=1.2), pauses=True),
    Request([5] * 17, replace(TURNS, n=2, top_p=0.9), pauses=True),
    Request([6], replace(TURNS, n=1, max_new_tokens=20), pauses=True),
]


@pytest.fixture(scope="module")
def policy(tiny_model):
    return Policy.load(tiny_model(), "none")


def converse(sampler, requests, allocator=None, haste=1.0, seed=0):
    """Between steps, each request is added and each paused sequence answered with probability `haste`."""
    chance, unsent, sequences = random.Random(seed), list(requests), []
    with sampler.running(allocator):
        while unsent or not all(each.finished for each in sequences):
            while unsent and chance.random() < haste:
                sequences += sampler.add(unsent.pop(0))
            for each in sequences:
                if each.paused and chance.random() < haste:
                    answer = [50 + each.last_turn[-1]] * (each.last_turn[-1] % 19)
                    sampler.extend(each, answer) if len(answer) <= each.room else sampler.finish(each)
            assert all(each.paused or each.finished for each in sampler.step())
    return [*map(sampler.rollout, sequences)], [each.activation_rows for each in sequences]


def drawn(rollout):
    return torch.tensor(list(rollout.mask or [1] * len(rollout.token_ids)), dtype=torch.bool)


def gradient(policy, rollouts, kept=None):
    for parameter in policy.parameters():
        parameter.grad = None
    if kept:
        batch, sampled = PackedBatch(rollouts, kept[1]), per_token(rollouts, "logprobs").float()
        policy.network.logprobs(batch, policy.scheme, kept[0], sampled).sum().backward()
    else:
        policy.backward(rollouts, lambda _, logprobs: logprobs.sum())
    return tiny.flat_gradient(policy.parameters())


@pytest.mark.parametrize("quant", [name for name, scheme in SCHEMES.items() if not scheme.floating])
def test_nothing_depends_on_timing_or_preemption(tiny_model, monkeypatch, quant):
    policy = Policy.load(tiny_model("granitemoe" if quant == "w4a8" else "llama"), quant)
    network, fed, next_logits = policy.network, [], policy.network.next_logits
    monkeypatch.setattr(
        network, "next_logits", lambda *given: fed.append(len(given[0])) or next_logits(*given)
    )

    def run(sampler, **timing):
        allocator = ActivationAllocator(network.activation_cache(330, policy.scheme))
        fed.clear()
        rollouts, rows = converse(sampler, REQUESTS, allocator, **timing)
        assert [each is not None for each in rows] == [True] * 6 + [False] * 2 + [True]
        return rollouts, gradient(policy, rollouts[:6], (allocator.activation_cache, rows[:6]))

    expected, replayed = run(policy.sampler)
    unpreempted, preempted = sum(fed), []
    assert unpreempted == 3 + 20 + 17 + 1 + sum(len(each.token_ids) - 1 for each in expected)
    assert sum(each.mask is not None for each in expected) > 4
    with torch.no_grad():
        for rollout, scored in zip(expected, network.score(expected, policy.scheme, 1000), strict=True):
            assert scored.tolist() == rollout.trained(rollout.logprobs)
    assert tiny.relative_error(replayed, gradient(policy, expected[:6])) < (
        1e-12 if quant == "none" else 2e-2
    )

    @settings(max_examples=3)
    @given(st.integers(2, 9), st.integers(1, 130), st.floats(0.05, 0.5), st.integers(0, 99))
    def holds(batch, slots, haste, seed):
        rollouts, again = run(replace(policy.sampler, batch=batch, cache_slots=slots), haste=haste, seed=seed)
        assert rollouts == expected and torch.equal(again, replayed)
        preempted.append(sum(fed) > unpreempted)

    holds()
    assert any(preempted)


def test_turns_have_the_log_probabilities_and_entropy_of_transformers(policy, tiny_model):
    plain, (rollouts, _) = tiny.plain(tiny_model()), converse(policy.sampler, REQUESTS[:1])
    for rollout in rollouts:
        mask, logits = drawn(rollout), tiny.plain_logits(plain, rollout).detach()
        assert rollout.mask and rollout.mask[0] == rollout.mask[-1] == 1
        expected = tiny.plain_logprobs(plain, rollout).detach() * mask
        assert_close(torch.tensor(rollout.logprobs), expected, rtol=0, atol=1e-4)
        entropy = torch.special.entr(logits[mask].softmax(1)).sum(1).mean()
        assert rollout.entropy == pytest.approx(float(entropy), abs=1e-4)


def test_requests_that_join_late_get_the_samples_that_they_would_alone(policy):
    """The cache grows under the running sequences, and greedy and truncated ones share their passes."""
    sampler, endless = policy.sampler, SamplingParams(n=2, max_new_tokens=30)
    kinds = [endless, replace(endless, temperature=0), replace(endless, top_k=5), replace(endless, top_p=0.5)]
    rollouts, _ = converse(sampler, [Request([7, 8], each) for each in kinds], haste=0.2)
    assert rollouts == [rollout for each in kinds for rollout in sampler.sample([[7, 8]], each)]
    later, _ = converse(sampler, [Request([7, 8], endless, first_sample=3)])
    assert later == sampler.sample([[7, 8]], replace(endless, n=5))[3:]


def test_a_stop_string_ends_only_the_turn_that_drew_it(policy):
    sampler, sampling = policy.sampler, SamplingParams(n=1, max_new_tokens=12)
    sampling = next(
        each
        for each in (replace(sampling, seed=(seed,)) for seed in range(99))
        if sampler.sample([[1]], replace(each, max_new_tokens=1))[0].token_ids[0] < 94
    )
    [whole] = sampler.sample([[1]], sampling)
    with sampler.running():
        [sequence] = sampler.add(Request([1], replace(sampling, stop=(whole.text[0],)), pauses=True))
        assert sampler.step() == [sequence] and not sampler.has_work
        assert (sequence.last_turn, sequence.room) == (whole.token_ids[:1], 10)
        with pytest.raises(ValueError, match="max_new_tokens"):
            sampler.extend(sequence, [0] * 11)
        sampler.extend(sequence, whole.token_ids[:1] * 2)
        with pytest.raises(ValueError, match="not paused"):
            sampler.finish(sequence)
        while sampler.has_work:
            sampler.step()
    rollout = sampler.rollout(sequence)
    assert (rollout.mask, rollout.finish_reason) == (bytes([1, 0, 0] + [1] * 9), "length")
    assert rollout.text.startswith(whole.text[0] * 3) and sequence.last_turn == rollout.token_ids[3:]


def test_an_abandoned_run_leaves_nothing_behind(policy, monkeypatch):
    sampler, expected = policy.sampler, policy.sampler.sample([[1, 2]], TURNS)
    sampler.add(Request([3], TURNS))
    sampler.step()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="not finite"):
        next_logits = policy.network.next_logits
        patch.setattr(policy.network, "next_logits", lambda *given: next_logits(*given) * torch.nan)
        sampler.step()
    assert not sampler.has_work

    with pytest.raises(RuntimeError, match="already in a run"), sampler.running():
        sampler.add(Request([3], TURNS, pauses=True))
        while not (stopped := sampler.step()):
            pass
        sampler.sample([[1, 2]], TURNS)
    with pytest.raises(ValueError, match="dropped"):
        sampler.extend(stopped[0], [])
    assert not sampler.has_work and sampler.sample([[1, 2]], TURNS) == expected


@pytest.mark.parametrize(("cache_slots", "batch"), [(4096, 128), (0, 128), (160, 3)])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_beginning_that_prompts_share_is_computed_once(tiny_model, monkeypatch, family, cache_slots, batch):
    policy = Policy.load(tiny_model(family))
    network, fed, next_logits = policy.network, [], policy.network.next_logits
    prompts = [[*range(60, 108), *end] for end in ([1] * 20, [], [2, 3], [4] * 9)]
    sampling = replace(TURNS, max_new_tokens=20)
    alone = [rollout for each in prompts for rollout in policy.sampler.sample([each], sampling)]
    monkeypatch.setattr(
        network, "next_logits", lambda *given: fed.extend(given[0].tolist()) or next_logits(*given)
    )
    sampler = replace(policy.sampler, cache_slots=cache_slots, batch=batch)
    allocator = ActivationAllocator(network.activation_cache(600, policy.scheme))
    sequences = sampler.generate(prompts, sampling, allocator)
    assert [*map(sampler.rollout, sequences)] == alone
    # The shortest prompt keeps its last block, since it needs logits of its own.
    assert sum(fed[at : at + 32] == prompts[0][:32] for at in range(len(fed))) == 1
    kept = allocator.activation_cache, [each.activation_rows for each in sequences]
    assert tiny.relative_error(gradient(policy, alone, kept), gradient(policy, alone)) < 2e-3


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_slow_tools_hold_no_more_states_than_a_batch_does(tiny_model, monkeypatch, family):
    policy = Policy.load(tiny_model(family))
    expected, _ = converse(policy.sampler, REQUESTS)
    network, states, next_logits = policy.network, set(), policy.network.next_logits
    monkeypatch.setattr(
        network, "next_logits", lambda *given: states.add(given[4].states) or next_logits(*given)
    )
    assert converse(replace(policy.sampler, batch=4), REQUESTS, haste=0.1)[0] == expected
    assert max(states) == 5
