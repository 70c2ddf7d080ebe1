"""The kernels that treat each row, or each value, on its own.

They are the norms, rotary embedding, activations, the softmax over a vocabulary, copies to and from the
activation cache, and AdamW. One compiled kernel both draws a token and scores it, so the two always agree.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import Activation, AdamWStep, Norm
from posttrain.kernels.gpu.common import (
    HALF,
    aligned,
    by_rows,
    kernel,
    launch,
    launch_patches,
    patch,
    power_of_two,
    tanh,
)

_NORM_GRADIENT_PARTS = 512


_ADAMW_CHUNK = 1024


def normalize(
    input: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm, dtype: torch.dtype = torch.float32
) -> Tensor:
    out, constants = input.new_empty(input.shape, dtype=dtype), _norm_constants(input, norm)
    operands = aligned(input), aligned(weight), None if bias is None else aligned(bias), out, len(input)
    launch(_normalize, (-(-len(input) // constants["ROWS"]),), *operands, **constants)
    return out


def normalize_backward(input: Tensor, weight: Tensor, norm: Norm, gradient: Tensor) -> tuple[Tensor, Tensor]:
    out, constants = input.new_empty(input.shape), _norm_constants(input, norm)
    parts = input.new_empty(min(_NORM_GRADIENT_PARTS, -(-len(input) // constants["ROWS"])), input.shape[1])
    operands = *map(aligned, (input, weight, gradient)), out, parts, len(input)
    launch(_normalize_backward, (len(parts),), *operands, **constants)
    return out, parts.sum(0)


def _norm_constants(input: Tensor, norm: Norm) -> dict[str, Any]:
    columns = power_of_two(input.shape[1])
    shape = {"WIDTH": input.shape[1], "ROWS": max(1, 1024 // columns), "COLUMNS": columns}
    return shape | {"EPSILON": norm.epsilon, "CENTRED": norm.centred, "num_warps": 4 if columns < 2048 else 8}


@triton.jit
def standardized(
    x: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr, CENTRED: tl.constexpr
) -> Any:
    if CENTRED:
        x = tl.where(exists, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON)
    return x * factor, factor


@kernel
def _normalize(
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPSILON: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    x = tl.load(input + row * WIDTH + column, exists, other=0.0)
    y = standardized(x, exists, WIDTH, EPSILON, CENTRED)[0] * tl.load(weight + column, column < WIDTH)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, y, exists)


@kernel
def _normalize_backward(
    input: tl.tensor,
    weight: tl.tensor,
    gradients: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPSILON: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    scale = tl.load(weight + column, column < WIDTH, other=0.0)
    for_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        cell, exists = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x, factor = standardized(tl.load(input + cell, exists, other=0.0), exists, WIDTH, EPSILON, CENTRED)
        gradient = tl.load(gradients + cell, exists, other=0.0)
        for_weight += gradient * x
        gradient *= scale
        for_input = gradient - x * tl.sum(gradient * x, 1, keep_dims=True) / WIDTH
        if CENTRED:
            for_input -= tl.sum(gradient, 1, keep_dims=True) / WIDTH
        tl.store(out + cell, for_input * factor, exists)
    tl.store(parts + tl.program_id(0) * WIDTH + column, tl.sum(for_weight, 0, keep_dims=True), column < WIDTH)


def rotate(input: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
    out = input.new_empty(input.shape)
    operands = *by_rows(input), aligned(cos), aligned(sin), out
    launch_patches(_rotate, *input.shape, *operands, HEAD=cos.shape[1], SIGN=-1 if backward else 1)
    return out


@kernel
def _rotate(
    input: tl.tensor,
    stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD: tl.constexpr,
    SIGN: tl.constexpr,
) -> None:
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    side, angle = tl.where(column % HEAD < HEAD // 2, -1, 1), row * HEAD + column % HEAD
    x = tl.load(input + row * stride + column, exists)
    turned = tl.load(input + row * stride + column - side * (HEAD // 2), exists) * (side * SIGN)
    y = x * tl.load(cos + angle, exists) + turned * tl.load(sin + angle, exists)
    tl.store(out + row * WIDTH + column, y, exists)


def activate(
    kind: Activation, input: Tensor, gated: bool, gradient: Tensor | None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Returns the activation or, given the `gradient` of that result, the gradient of the input."""
    rows, width = len(input), input.shape[1] // 2 if gated else input.shape[1]
    out = input.new_empty((rows, width) if gradient is None else input.shape, dtype=dtype)
    operands = aligned(input), None if gradient is None else aligned(gradient), out
    launch_patches(_activate, rows, width, *operands, KIND=kind, GATED=gated)
    return out


@triton.jit
def _value_and_slope(x: tl.tensor, KIND: tl.constexpr) -> Any:
    if KIND == "tanh":
        value = tanh(x)
        slope = 1 - value * value
    elif KIND == "sigmoid":
        value = tl.sigmoid(x)
        slope = value * (1 - value)
    elif KIND == "softplus":
        small = tl.exp(-tl.abs(x))
        # Adding a very small number to 1 would lose its digits.
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        value, slope = tl.maximum(x, 0.0) + tail, tl.sigmoid(x)
    else:
        # Both are x * sigmoid(u). For GELU, u = sqrt(8 / pi) * (x + 0.044715 x^3).
        LINEAR: tl.constexpr = 1.0 if KIND == "silu" else 1.5957691216057308
        CUBIC: tl.constexpr = 0.0 if KIND == "silu" else 0.07135481627260025
        gate = tl.sigmoid(x * (LINEAR + CUBIC * x * x))
        value, slope = x * gate, gate * (1 + x * (1 - gate) * (LINEAR + 3 * CUBIC * x * x))
    return value, slope


@kernel
def _activate(
    input: tl.tensor,
    gradients: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    cell = row * (2 * WIDTH if GATED else WIDTH) + column
    value, slope = _value_and_slope(tl.load(input + cell, exists), KIND)
    up = tl.load(input + cell + WIDTH, exists) if GATED else 1.0
    if gradients is None:
        tl.store(out + row * WIDTH + column, value * up, exists)
    else:
        gradient = tl.load(gradients + row * WIDTH + column, exists)
        tl.store(out + cell, gradient * slope * up, exists)
        if GATED:
            tl.store(out + cell + WIDTH, gradient * value, exists)


def _launch_rows(function: Any, logits: Tensor, *arguments: Any) -> None:
    rows, width = logits.shape
    chunk = min(8192, power_of_two(width))
    constants = {"WIDTH": width, "CHUNK": chunk, "num_warps": max(1, chunk // 512)}
    launch(function, (rows,), aligned(logits), *arguments, **constants)


def pick(
    logits: Tensor, temperatures: Tensor, uniforms: Tensor | None, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """The log-probabilities of `tokens`, and the entropies. With `uniforms`, it draws `tokens` first."""
    logprobs, entropies = logits.new_empty(len(logits)), logits.new_empty(len(logits))
    given = logits.new_empty(1, dtype=torch.float64) if uniforms is None else uniforms
    inputs = map(aligned, (temperatures, given, tokens))
    _launch_rows(_pick, logits, *inputs, logprobs, entropies, int(uniforms is not None))
    return logprobs, entropies


def softmax(logits: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape)
    _launch_rows(_softmax, logits, None, None, None, out)
    return out


def score_backward(logits: Tensor, temperatures: Tensor, tokens: Tensor, gradient: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape)
    _launch_rows(_softmax, logits, *map(aligned, (temperatures, tokens, gradient)), out)
    return out


@triton.jit
def _chunk(row: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> Any:
    token = start + tl.arange(0, CHUNK)
    return token, tl.load(row + token, token < WIDTH, other=float("-inf"))


@triton.jit
def _moments(row: tl.tensor, inverse_temp: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> Any:
    """The largest logit; and, with x a logit less that over the temperature, the sums of e^x and x e^x."""
    peaks = tl.full((CHUNK,), float("-inf"), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        peaks = tl.maximum(peaks, _chunk(row, start, WIDTH, CHUNK)[1])
    peak, masses, moments = tl.max(peaks), tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        x = (_chunk(row, start, WIDTH, CHUNK)[1] - peak) * inverse_temp
        weights = tl.exp(x)
        masses += weights
        moments += weights * tl.where(weights > 0, x, 0.0)
    return peak, tl.sum(masses), tl.sum(moments)


@triton.jit
def _drawn(
    row: tl.tensor,
    peak: tl.tensor,
    inverse_temp: tl.tensor,
    target: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The last possible token with no more than `target` of the mass before it: its chunk, then itself."""
    passed, before, chosen = tl.zeros((), tl.float64), tl.zeros((), tl.float64), 0
    for start in range(0, WIDTH, CHUNK):
        mass = tl.sum(tl.exp((_chunk(row, start, WIDTH, CHUNK)[1] - peak) * inverse_temp)).to(tl.float64)
        reached = (mass > 0) & (passed <= target)
        before, chosen = tl.where(reached, passed, before), tl.where(reached, start, chosen)
        passed += mass
    token, logits = _chunk(row, chosen, WIDTH, CHUNK)
    weights = tl.exp((logits - peak) * inverse_temp).to(tl.float64)
    return tl.max(tl.where((weights > 0) & (before + (tl.cumsum(weights, 0) - weights) <= target), token, 0))


@triton.jit
def _likeliest(row: tl.tensor, peak: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    firsts = tl.full((CHUNK,), WIDTH - 1, tl.int32)
    for start in range(0, WIDTH, CHUNK):
        token, logits = _chunk(row, start, WIDTH, CHUNK)
        firsts = tl.where(logits == peak, tl.minimum(firsts, token), firsts)
    return tl.min(firsts)


@kernel
def _pick(
    logits: tl.tensor,
    temperatures: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
    drawing: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64)
    row, inverse_temp = logits + at * WIDTH, 1 / tl.load(temperatures + at)
    peak, mass, moment = _moments(row, inverse_temp, WIDTH, CHUNK)
    if drawing != 0:
        uniform = tl.load(uniforms + at)
        if uniform < 0:
            token = _likeliest(row, peak, WIDTH, CHUNK)
        else:
            token = _drawn(row, peak, inverse_temp, uniform * mass, WIDTH, CHUNK)
        tl.store(tokens + at, token)
    else:
        token = tl.load(tokens + at).to(tl.int32)
    tl.store(logprobs + at, (tl.load(row + token) - peak) * inverse_temp - tl.log(mass))
    tl.store(entropies + at, tl.log(mass) - moment / mass)


@kernel
def _softmax(
    logits: tl.tensor,
    temperatures: tl.tensor,
    tokens: tl.tensor,
    gradients: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Writes the softmax or, given `tokens`, the gradient of their log-probabilities."""
    at = tl.program_id(0).to(tl.int64)
    row, inverse_temp = logits + at * WIDTH, 1.0 if tokens is None else 1 / tl.load(temperatures + at)
    peak, mass, _ = _moments(row, inverse_temp, WIDTH, CHUNK)
    for start in range(0, WIDTH, CHUNK):
        token, chunk = _chunk(row, start, WIDTH, CHUNK)
        result = tl.exp((chunk - peak) * inverse_temp) / mass
        if tokens is not None:
            result = ((token == tl.load(tokens + at)).to(tl.float32) - result) * (
                tl.load(gradients + at) * inverse_temp
            )
        tl.store(out + at * WIDTH + token, result, token < WIDTH)


def keep(values: Tensor, rows: Tensor, kept: Tensor) -> None:
    launch_patches(
        _move, *values.shape, *by_rows(values), *by_rows(kept.view(HALF)), aligned(rows), KEEP=True
    )


def recall(kept: Tensor, rows: Tensor, width: int) -> Tensor:
    out = kept.new_empty(len(rows), width, dtype=torch.float32)
    launch_patches(_move, *out.shape, *by_rows(out), *by_rows(kept.view(HALF)), aligned(rows), KEEP=False)
    return out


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
