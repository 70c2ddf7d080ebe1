"""What lasts between passes: kept activations, and AdamW's moments."""

import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import AdamWStep
from posttrain.kernels.gpu.common import HALF, aligned, by_rows, kernel, launch, launch_patches, patch

_ADAMW_CHUNK = 1024


def keep(values: Tensor, rows: Tensor, kept: Tensor) -> None:
    launch_patches(
        _move, *values.shape, *by_rows(values), *by_rows(kept.view(HALF)), aligned(rows), KEEP=True
    )


def recall(kept: Tensor, rows: Tensor, out: Tensor) -> None:
    launch_patches(_move, *out.shape, *by_rows(out), *by_rows(kept.view(HALF)), aligned(rows), KEEP=False)


@kernel
def _move(
    values: tl.tensor,
    stride: tl.tensor,
    kept: tl.tensor,
    kept_stride: tl.tensor,
    kept_rows: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEEP: tl.constexpr,
) -> None:
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    kept_row = tl.load(kept_rows + row, row < rows, other=-1)
    value, cell = values + row * stride + column, kept + kept_row * kept_stride + column
    exists &= kept_row >= 0
    if KEEP:
        tl.store(cell, tl.load(value, exists), exists)
    else:
        tl.store(value, tl.load(cell, exists), exists)


def adamw(weights: Tensor, gradient: Tensor, moments: Tensor, step: AdamWStep) -> None:
    count = weights.numel()
    rates = step.lr / (1 - step.beta1**step.number), 1 / (1 - step.beta2**step.number)
    numbers = step.gradient_scale, 1 - step.lr * step.weight_decay, *rates, step.seed & 0x7FFFFFFF
    constants = {"BETA1": step.beta1, "BETA2": step.beta2, "EPSILON": step.epsilon, "CHUNK": _ADAMW_CHUNK}
    operands = weights.detach(), gradient, moments, count, *map(float, numbers[:-1]), numbers[-1]
    launch(_adamw, (-(-count // _ADAMW_CHUNK),), *operands, **constants, SMALL=moments.numel() == count)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@kernel
def _adamw(
    weights: tl.tensor,
    gradients: tl.tensor,
    moments: tl.tensor,
    count: tl.tensor,
    gradient_scale: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    variance_scale: tl.tensor,
    seed: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    CHUNK: tl.constexpr,
    SMALL: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    exists = at < count
    gradient, mean = tl.load(gradients + at, exists) * gradient_scale, tl.load(moments + at, exists)
    if SMALL:
        variance = (_bits(mean) >> 16 << 16).to(tl.float32, bitcast=True)
        mean = (_bits(mean) << 16).to(tl.float32, bitcast=True)
    else:
        variance = tl.load(moments + count + at, exists)
    mean += (1 - BETA1) * (gradient - mean)
    variance += (1 - BETA2) * (gradient * gradient - variance)
    change = rate * mean / (tl.sqrt(variance * variance_scale) + EPSILON)
    tl.store(weights + at, tl.load(weights + at, exists) * decay - change, exists)
    tl.store(gradients + at, 0.0, exists)
    if SMALL:
        noise = _bits(tl.randint(seed, at.to(tl.int32)))
        word = ((_bits(variance) + (noise >> 16)) >> 16 << 16) | ((_bits(mean) + (noise & 0xFFFF)) >> 16)
        tl.store(moments + at, word.to(tl.float32, bitcast=True), exists)
    else:
        tl.store(moments + at, mean, exists)
        tl.store(moments + count + at, variance, exists)
