"""Softmax over a vocabulary, a row to a program. One compiled kernel both draws and scores."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.gpu.common import aligned, kernel, launch, power_of_two


def _launch_rows(function: Any, logits: Tensor, *arguments: Any) -> None:
    rows, width = logits.shape
    chunk = min(8192, power_of_two(width))
    launch(
        function,
        (rows,),
        aligned(logits),
        *arguments,
        WIDTH=width,
        CHUNK=chunk,
        num_warps=max(1, chunk // 512),
    )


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
def _moments(row: tl.tensor, coldness: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> Any:
    """The largest logit; and, with x a logit less that over the temperature, the sums of e^x and x e^x."""
    peaks = tl.full((CHUNK,), float("-inf"), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        peaks = tl.maximum(peaks, _chunk(row, start, WIDTH, CHUNK)[1])
    peak, masses, moments = tl.max(peaks), tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        x = (_chunk(row, start, WIDTH, CHUNK)[1] - peak) * coldness
        weights = tl.exp(x)
        masses += weights
        moments += weights * tl.where(weights > 0, x, 0.0)
    return peak, tl.sum(masses), tl.sum(moments)


@triton.jit
def _drawn(
    row: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    target: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The last possible token with no more than `target` of the mass before it: its chunk, then itself."""
    passed, before, chosen = tl.zeros((), tl.float64), tl.zeros((), tl.float64), 0
    for start in range(0, WIDTH, CHUNK):
        mass = tl.sum(tl.exp((_chunk(row, start, WIDTH, CHUNK)[1] - peak) * coldness)).to(tl.float64)
        reached = (mass > 0) & (passed <= target)
        before, chosen = tl.where(reached, passed, before), tl.where(reached, start, chosen)
        passed += mass
    token, logits = _chunk(row, chosen, WIDTH, CHUNK)
    weights = tl.exp((logits - peak) * coldness).to(tl.float64)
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
    row, coldness = logits + at * WIDTH, 1 / tl.load(temperatures + at)
    peak, mass, moment = _moments(row, coldness, WIDTH, CHUNK)
    if drawing != 0:
        uniform = tl.load(uniforms + at)
        if uniform < 0:
            token = _likeliest(row, peak, WIDTH, CHUNK)
        else:
            token = _drawn(row, peak, coldness, uniform * mass, WIDTH, CHUNK)
        tl.store(tokens + at, token)
    else:
        token = tl.load(tokens + at).to(tl.int32)
    tl.store(logprobs + at, (tl.load(row + token) - peak) * coldness - tl.log(mass))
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
    """With `tokens`, the gradient of their log-probabilities instead."""
    at = tl.program_id(0).to(tl.int64)
    row, coldness = logits + at * WIDTH, 1.0 if tokens is None else 1 / tl.load(temperatures + at)
    peak, mass, _ = _moments(row, coldness, WIDTH, CHUNK)
    for start in range(0, WIDTH, CHUNK):
        token, chunk = _chunk(row, start, WIDTH, CHUNK)
        result = tl.exp((chunk - peak) * coldness) / mass
        if tokens is not None:
            result = ((token == tl.load(tokens + at)).to(tl.float32) - result) * (
                tl.load(gradients + at) * coldness
            )
        tl.store(out + at * WIDTH + token, result, token < WIDTH)
