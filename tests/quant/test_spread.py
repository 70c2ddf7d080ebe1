import pytest
import torch

from posttrain import kernels
from posttrain.kernels.reference import quantize_weights
from posttrain.quant import SCHEMES, Matrix, Weight, spread_masters


def saved_as(dtype, columns=1000):
    return (0.2 * torch.randn(1000, columns, generator=torch.Generator().manual_seed(0))).to(dtype).float()


def spread(values, quant, trained=True):
    parameter = values.clone().requires_grad_(trained)
    spread_masters([Matrix(kernels.backend(), [Weight(parameter)])], SCHEMES[quant])
    return parameter.detach()


def progress(values, step):
    """How far the 4-bit weights move along a step of the masters, as a multiple of it."""
    signs = torch.randn(values.shape, generator=torch.Generator().manual_seed(1)).sign()
    moved = quantize_weights(values + step * signs, 4) - quantize_weights(values, 4)
    return float((moved * signs).mean() / step)


def test_quantized_weights_follow_a_small_step_in_proportion():
    values = saved_as(torch.bfloat16)
    assert progress(values, 1e-5) > 5
    assert progress(spread(values, "w4a16"), 1e-5) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("quant", "bits"), [("w4a16", 4), ("w8a16", 8)])
def test_the_policy_is_unchanged_and_masters_move_less_than_their_precision(dtype, quant, bits):
    values = saved_as(dtype, columns=70)
    moved = spread(values, quant)
    assert torch.equal(quantize_weights(moved, bits), quantize_weights(values, bits))
    assert 0 < ((moved - values) / values).abs().max() <= torch.finfo(dtype).eps


def test_fp32_weights_frozen_weights_and_full_precision_are_left_alone():
    fine, coarse = saved_as(torch.float32, 64), saved_as(torch.bfloat16, 64)
    assert torch.equal(spread(fine, "w4a16"), fine)
    assert torch.equal(spread(coarse, "w4a16", trained=False), coarse)
    assert torch.equal(spread(coarse, "none"), coarse)
