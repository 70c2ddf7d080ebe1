import math

import pytest
import torch

from posttrain import kernels
from posttrain.train.optimizer import Optimizer
from tests.tiny import relative_error


def compare(make_theirs, shape, **options):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizer = Optimizer(kernels.backend(), {"w": ours}, max_norm=30, weight_decay=0.1, **options)
    other = make_theirs([theirs])
    for scale in (0.1, 5, 0.3, 2):
        theirs.grad = scale * torch.randn(shape)
        ours.grad = theirs.grad.clone()
        assert optimizer.step(0.01) == pytest.approx(float(torch.nn.utils.clip_grad_norm_(theirs, 30)))
        other.step()
        assert not ours.grad.any()
    return relative_error(ours.detach() - start, theirs.detach() - start)


def test_adamw_with_clipping_is_torchs():
    assert (
        compare(lambda each: torch.optim.AdamW(each, 0.01, weight_decay=0.1), (20, 50), small_state=False)
        < 1e-4
    )


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_muon_is_torchs_within_its_bf16(shape):
    def muon(parameters):
        return torch.optim.Muon(parameters, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")

    assert compare(muon, shape, muon={"w"}) < 0.03


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(poison):
    weights = torch.ones(3, requires_grad=True)
    weights.grad = torch.tensor([1, poison, 1])
    optimizer = Optimizer(kernels.backend(), {"w": weights}, max_norm=1)
    assert not math.isfinite(optimizer.step(0.1))
    assert (weights.tolist(), weights.grad.tolist(), optimizer.steps) == ([1] * 3, [0] * 3, 0)
