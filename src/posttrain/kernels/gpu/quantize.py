"""Levels and scales. A row's levels lie in order, two to a byte at 4 bits, with zeros to a whole stride."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import FP8, GROUP, Packed, round_up
from posttrain.kernels.gpu.common import HALF, by_rows, kernel, launch

STRIDE = 128
"""A packed matrix is padded to a multiple of this, both ways."""

_GROUP, _FP8 = tl.constexpr(GROUP), tl.constexpr(FP8)
_LEVELS = {4: torch.int8, 8: torch.int8, FP8: torch.float8_e4m3fn, 16: HALF, 32: torch.float32}
_ROWS = 8


def _empty(
    shape: tuple[int, ...], inputs: int, bits: int, scale: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    width = round_up(inputs, STRIDE)
    levels = torch.empty(*shape, width >> (bits == 4), dtype=_LEVELS[bits], device=device)
    return levels, None if bits >= 16 else torch.empty(*shape, width // GROUP, dtype=scale, device=device)


def allocate(experts: int, outputs: int, inputs: int, bits: int, device: torch.device) -> Packed:
    storage = _empty((experts, round_up(outputs, STRIDE)), inputs, bits, torch.float16, device)
    for part in storage:
        if part is not None:
            part.zero_()
    return Packed(experts, outputs, inputs, bits, storage)


def pack(values: Tensor, packed: Packed, expert: int, first_output: int) -> None:
    _write(values, *_of_expert(packed, expert, first_output), packed.bits)


def activations(rows: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    levels, scales = _empty((len(rows),), rows.shape[1], bits, torch.float32, rows.device)
    _write(rows, levels, scales, bits)
    return levels, scales


def unpack(packed: Packed, expert: int, dtype: torch.dtype) -> Tensor:
    levels, scales = _of_expert(packed, expert)
    width = round_up(packed.inputs, STRIDE)
    out = torch.empty(len(levels), width, dtype=dtype, device=levels.device)
    grid = len(levels) // 32, width // STRIDE
    launch(_unpack, grid, levels, scales, out, INPUTS=width, BITS=packed.bits, ROWS=32, STEP=STRIDE)
    return out[: packed.outputs, : packed.inputs]


def _of_expert(packed: Packed, expert: int, first_output: int = 0) -> tuple[Tensor, Tensor | None]:
    levels, scales = packed.storage
    return levels[expert, first_output:], None if scales is None else scales[expert, first_output:]


def _write(values: Tensor, levels: Tensor, scales: Tensor | None, bits: int) -> None:
    rows, width = values.shape
    padded = round_up(width, STRIDE)
    shape = {"WIDTH": width, "INPUTS": padded, "BITS": bits, "ROWS": _ROWS, "STEP": STRIDE}
    launch(_quantize, (-(-rows // _ROWS), padded // STRIDE), *by_rows(values), levels, scales, rows, **shape)


@kernel
def _quantize(
    values: tl.tensor,
    stride: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    start = tl.program_id(1) * STEP
    column = start + tl.arange(0, STEP)[None, :]
    x = tl.load(values + row * stride + column, (row < rows) & (column < WIDTH), other=0.0)
    if BITS < 16:
        x, scale = _levels_and_scales(x.reshape(ROWS, STEP // _GROUP, _GROUP), scales.dtype.element_ty, BITS)
        group = start // _GROUP + tl.arange(0, STEP // _GROUP)[None, :]
        tl.store(scales + row * (INPUTS // _GROUP) + group, scale, row < rows)
        x = x.reshape(ROWS, STEP)
    if BITS == 4:
        even, odd = x.to(tl.int32).reshape(ROWS, STEP // 2, 2).split()
        byte = start // 2 + tl.arange(0, STEP // 2)[None, :]
        tl.store(levels + row * (INPUTS // 2) + byte, ((even & 15) | (odd << 4)).to(tl.int8), row < rows)
    else:
        tl.store(levels + row * INPUTS + column, x.to(levels.dtype.element_ty), row < rows)


@triton.jit
def _levels_and_scales(groups: tl.tensor, STORED: tl.constexpr, BITS: tl.constexpr) -> Any:
    peak = tl.max(tl.abs(groups), 2)
    peak = tl.where(tl.max((groups != groups).to(tl.int32), 2) > 0, float("nan"), peak)
    HIGHEST: tl.constexpr = 448.0 if BITS == _FP8 else 127.0 if BITS == 8 else 7.0
    if BITS == 4:
        scale = peak * tl.where(tl.max(groups, 2) == peak, -0.125, 0.125)
    else:
        scale = tl.div_rn(peak, HIGHEST)
    scale = scale.to(STORED).to(tl.float32)
    factor = tl.where(tl.abs(scale) < 1e-30, 0.0, tl.div_rn(1.0, scale))
    x = tl.clamp(groups * factor[:, :, None], -8.0 if BITS == 4 else -HIGHEST, HIGHEST)
    # Adding 1.5 * 2^23 steps leaves no bit below a step, so it rounds to the nearest, with ties to even.
    shift = 12582912.0
    if BITS == _FP8:
        octave = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift *= tl.maximum(octave, 0.015625) * 0.125
    return (x + shift) - shift, scale


@triton.jit
def load_levels(
    levels: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    if BITS == 4:
        byte = tl.multiple_of(start // 2, STEP // 2) + tl.arange(0, STEP // 2)
        pairs = tl.load(levels + row[:, None] * (INPUTS // 2) + byte[None, :])
        tile = tl.interleave((pairs << 4) >> 4, pairs >> 4)
    else:
        tile = tl.load(levels + row[:, None] * INPUTS + (start + tl.arange(0, STEP))[None, :])
    return tile


@triton.jit
def load_weights(
    levels: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Levels times scales, in fp32, where the product is exact."""
    tile = load_levels(levels, row, start, INPUTS, BITS, STEP).to(tl.float32)
    if BITS < 16:
        group = tl.multiple_of(start // _GROUP, STEP // _GROUP) + tl.arange(0, STEP // _GROUP)
        scale = tl.load(scales + row[:, None] * (INPUTS // _GROUP) + group[None, :]).to(tl.float32)
        tile *= (
            scale[:, :, None].broadcast_to(row.shape[0], STEP // _GROUP, _GROUP).reshape(row.shape[0], STEP)
        )
    return tile


@kernel
def _unpack(
    levels: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * STEP
    weights = load_weights(levels, scales, row, start, INPUTS, BITS, STEP)
    tl.store(out + row[:, None] * INPUTS + start + tl.arange(0, STEP)[None, :], weights)
