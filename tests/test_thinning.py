from dataclasses import replace

import pytest
import torch

from posttrain import Policy, quant, thinning
from tests import tiny


@pytest.mark.parametrize("share", [1e-3, 0.07, 1.0])
def test_the_chances_add_the_variance_that_was_asked_for(share):
    sizes = tiny.random(500).mul(2).exp()
    each = thinning.chances(sizes, share).double()
    assert float((sizes.square() * (1 / each - 1)).sum() / sizes.square().sum()) == pytest.approx(share, 1e-3)
    assert torch.allclose(thinning.chances(torch.ones(9), share), torch.tensor(1 / (1 + share)))


def test_zeros_are_dropped_and_what_is_not_finite_is_kept():
    assert thinning.chances(torch.zeros(3), 0.1).tolist() == [0, 0, 0]
    for fault in (torch.nan, torch.inf):
        assert thinning.chances(torch.tensor([0, 1, fault]), 0.1)[[0, 2]].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("family", "rank"), [("llama", None), ("llama", 2), ("gpt2", None), ("qwen3_moe", None)]
)
def test_the_mean_of_thinned_gradients_tends_to_the_whole_one(tiny_model, monkeypatch, family, rank):
    monkeypatch.setattr(thinning, "WORD_VARIANCE", 0.05)
    monkeypatch.setattr(quant, "WORDS_AT_ONCE", 50)
    policy = Policy.load(tiny_model(family), lora_rank=rank)
    rollouts = policy.sample(["One"], n=2, max_new_tokens=12)

    def gradient(divisor):
        """Each divisor gives other bits, and so another draw."""
        policy.backward(rollouts, divisor=divisor)
        flat = tiny.flat_gradient(policy.parameters()) * divisor
        for parameter in policy.parameters():
            parameter.grad = None
        return flat

    whole = gradient(1)
    policy.learner_scheme = replace(policy.scheme, thinned=True)
    draws = torch.stack([gradient(1 + number / 100) for number in range(64)])
    assert torch.equal(gradient(1), draws[0])
    one = (draws - whole).norm(dim=1).square().mean().sqrt()
    assert 0.05 < one / whole.norm() < 0.7
    assert (draws.mean(0) - whole).norm() < 1.3 * one / 64**0.5
