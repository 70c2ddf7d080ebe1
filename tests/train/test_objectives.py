"""Values and gradients worked out by hand, inside, at and beyond each clip edge."""

import math
from dataclasses import replace

import pytest
import torch

from posttrain.train import objectives
from posttrain.train.objectives import OBJECTIVES, Band, Ppo, Responses, Totals
from posttrain.train.rl_loss import mismatch

PUBLISHED = replace(OBJECTIVES["tbpo"], clip=Band(scaled=False))
DUAL = replace(OBJECTIVES["grpo"], clip=Ppo(0.2, 0.2, dual=3))
ALL = OBJECTIVES | {"published": PUBLISHED, "dual": DUAL}
HAIR = 1e-9


def run(objective, token_ratios, advantage, rhos=None, totals=None, references=None):
    """Each of the lists holds a list for each response. Returns the gain, its gradient, and the loss."""

    def logs(lists):
        return torch.tensor([value for each in lists for value in each], dtype=torch.float64).log()

    lengths = torch.tensor([len(each) for each in token_ratios])
    old = torch.full((int(lengths.sum()),), -2.0, dtype=torch.float64)
    current = (old + logs(token_ratios)).requires_grad_()
    sampled, reference = old - logs(rhos) if rhos else old, references and old + logs(references)
    responses = Responses(
        current,
        old,
        sampled,
        lengths,
        torch.tensor(advantage, dtype=torch.float64).repeat_interleave(lengths),
        reference,
    )
    loss = objective.loss(responses, totals or Totals(len(lengths), len(old), int(lengths.max())))
    (-loss.value).backward()
    return -loss.value.item(), current.grad.tolist(), loss


EDGES = [
    ("grpo", +2, None, 1.2), ("grpo", -2, 0.8, None),
    ("dr-grpo", +2, None, 1.2), ("dr-grpo", -2, 0.8, None),
    ("dapo", +2, None, 1.28), ("dapo", -2, 0.8, None),
    ("gspo", +2, None, 1.0004), ("gspo", -2, 0.9997, None),
    ("dual", +2, None, 1.2), ("dual", -2, 0.8, 3),
    ("published", +2, None, 1.0004), ("published", -2, 0.9997, 1.0007),
]  # fmt: skip


@pytest.mark.parametrize(("name", "advantage", "low", "high"), EDGES)
def test_clip_edges(name, advantage, low, high):
    inside = [1, low + HAIR if low else 0.01, high - HAIR if high else 50]
    beyond = [*([low - HAIR, low / 2] if low else []), *([high + HAIR, high * 2] if high else [])]
    for ratio in inside:
        gain, gradient, loss = run(ALL[name], [[ratio]], [advantage])
        assert [gain, *gradient] == pytest.approx([ratio * advantage] * 2)
        assert not (loss.below | loss.above).any()
    for ratio in beyond:
        gain, gradient, loss = run(ALL[name], [[ratio]], [advantage])
        assert (gain, gradient) == (pytest.approx((low if ratio < 1 else high) * advantage), [0])
        assert (bool(loss.below), bool(loss.above)) == (ratio < 1, ratio > 1)


@pytest.mark.parametrize("advantage", [2, -2])
@pytest.mark.parametrize(("ratio", "weight"), [(0.1, 0.1), (5 - HAIR, 5), (5 + HAIR, 5), (40, 5)])
def test_cispo_caps_the_weight_and_keeps_the_gradient(advantage, ratio, weight):
    gain, gradient, _ = run(ALL["cispo"], [[ratio]], [advantage])
    assert [gain, *gradient] == pytest.approx(
        [weight * advantage * (math.log(ratio) - 2), weight * advantage]
    )


@pytest.mark.parametrize(
    ("name", "short", "long"),
    [
        ("grpo", 1 / 4, 1 / 12),
        ("gspo", 1 / 4, 1 / 12),
        ("tbpo", 1 / 4, 1 / 12),
        ("dr-grpo", 1 / 40, 1 / 40),
        ("dapo", 1 / 9, 1 / 9),
        ("cispo", 1 / 9, 1 / 9),
    ],
)
def test_aggregation_counts_responses_that_were_skipped(name, short, long):
    _, gradient, _ = run(
        ALL[name], [[1], [1, 1, 1]], [1, -1], totals=Totals(responses=4, tokens=9, length_limit=10)
    )
    assert gradient == pytest.approx([short, -long, -long, -long])


def test_tbpo_masks_whole_responses_and_keeps_them_in_the_denominator():
    gain, gradient, _ = run(PUBLISHED, [[4, 0.25 * 1.0002**2], [1, 1.1]], [-1, -1], rhos=[[1, 2.25], [9, 9]])
    assert gain == pytest.approx(-(1.5 * 1.0002 + 2 * 1.0007) / 2)
    assert gradient == pytest.approx([-1.5 * 1.0002 / 4] * 2 + [0, 0])


@pytest.mark.parametrize(
    ("length", "noise", "low", "high"),
    [
        (4096, 0, 0.9997, 1.0007),
        (2048, 0, 0.9997, 1.0007),
        (16, 0, 0.9623, 1.0937),
        (16, 0.2, 0.8707, 1.2087),
    ],
)
def test_the_band_widens_for_short_responses_and_for_noise(length, noise, low, high):
    bounds = Band(noise=noise).bounds(torch.tensor([False]), torch.tensor([length], dtype=torch.float64))
    assert [float(each) for each in bounds] == pytest.approx([low, high], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("none", [1] * 4),
        ("truncated", [0.01, 1.9, 2, 2]),
        ("masked", [0.01, 1.9, 2.9, 0]),
        ("sequence", [0.5, 1.9, 2, 2]),
    ],
)
def test_corrections(name, weights):
    objective = replace(ALL["grpo"], correction=objectives.CORRECTIONS[name])
    assert run(objective, [[1]] * 4, [4] * 4, rhos=[[0.01], [1.9], [2.9], [3.1]])[1] == pytest.approx(weights)
    assert run(objective, [[1]] * 4, [4] * 4)[1] == [1] * 4


def test_kl_to_the_starting_model():
    gain, gradient, _ = run(replace(ALL["grpo"], kl=0.1), [[1]], [0], references=[[2]])
    assert [gain, *gradient] == pytest.approx([-0.1 * (1 - math.log(2)), 0.1])


def test_advantages():
    assert objectives.centred([1, 0, None, 0, 0]) == [0.75, -0.25, 0, -0.25, -0.25]
    assert objectives.normalized([1, 0, None, 0, 0]) == pytest.approx([1.5, -0.5, 0, -0.5, -0.5], abs=1e-5)
    for equal in ([0.9] * 7, [0.1] * 3, [None, 5], [None, None]):
        assert objectives.normalized(equal) == [0] * len(equal)


def test_the_length_penalty_is_dapos():
    penalties = [objectives.length_penalty(length, 20480, 0.2) for length in (100, 16384, 18432, 20480)]
    assert penalties == pytest.approx([0, 0, -0.5, -1])


def test_mismatch_measures():
    assert mismatch(torch.tensor([0.2, 0.1]).log(), torch.tensor([0.1, 0.4]).log()) == pytest.approx(
        {
            "mismatch_max": math.log(4),
            "mismatch_tokens": 2,
            "mismatch_kl": (1 - math.log(2) - 0.75 + math.log(4)) / 2,
            "mismatch_chi2": (1 + 0.75**2) / 2,
            "mismatch_ess": 2.25**2 / (2 * (4 + 0.25**2)),
        },
        rel=1e-5,
    )
