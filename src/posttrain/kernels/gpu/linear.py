"""Quantizes matrices and multiplies by them, with the order of each sum fixed by the matrix's shape alone.

A packed row holds its levels in order, two to a byte at 4 bits, padded with zeros to a multiple of `STRIDE`.

A narrow matrix has too few tiles to fill a card while decoding, so its inputs are cut into parts. Each part
is summed from zero and the parts are added in order, whether one program does them all or each has its own.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import FP8, GROUP, Packed, Rounding, round_up
from posttrain.kernels.gpu.common import (
    HALF,
    aligned,
    by_rows,
    kernel,
    launch,
    launch_patches,
    patch,
    power_of_two,
    product,
)
from posttrain.kernels.reference import weight_levels

STRIDE = 128
"""A packed matrix is padded to a multiple of this, both ways."""

_GROUP, _FP8 = tl.constexpr(GROUP), tl.constexpr(FP8)
_LEVELS = {4: torch.int8, 8: torch.int8, FP8: torch.float8_e4m3fn, 16: HALF, 32: torch.float32}
_ROWS = 8


def _empty(
    shape: tuple[int, ...], inputs: int, bits: int, scale: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    width = round_up(inputs, STRIDE)
    levels = torch.empty(*shape, width // 2 if bits == 4 else width, dtype=_LEVELS[bits], device=device)
    return levels, None if bits >= 16 else torch.empty(*shape, width // GROUP, dtype=scale, device=device)


def allocate(experts: int, outputs: int, inputs: int, bits: int, device: torch.device) -> Packed:
    storage = _empty((experts, round_up(outputs, STRIDE)), inputs, bits, torch.float16, device)
    for part in storage:
        if part is not None:
            part.zero_()
    return Packed(experts, outputs, inputs, bits, storage)


def pack(parts: Sequence[Tensor], packed: Packed, expert: int, roundings: Sequence[Rounding] = ()) -> None:
    first_output = 0
    for part, rounding in itertools.zip_longest(parts, roundings):
        levels, scales = _of_expert(packed, expert, first_output)
        if rounding and scales is not None:  # Torch does this fast enough on a card.
            chosen = weight_levels(part, 4, rounding)[0].flatten(1)
            levels[: len(part), : chosen.shape[1] // 2] = chosen[:, ::2] & 15 | chosen[:, 1::2] << 4
            scales[: len(part), : rounding.scales.shape[1]] = rounding.scales.flatten(1)
        else:
            _write(part, levels, scales, packed.bits)
        first_output += len(part)


def activations(rows: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    if bits >= 16 and rows.dtype == _LEVELS[bits] and rows.shape[1] % STRIDE == 0:
        return aligned(rows), None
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


_BUSY_OUTPUTS = 16384  # with this many outputs and parts, every multiprocessor has a tile or two


class Tile(NamedTuple):
    TOKENS: int
    COLUMNS: int
    STEP: int
    num_warps: int
    num_stages: int


DECODING, BULK = Tile(64, 64, 128, 4, 3), Tile(128, 128, 128, 8, 3)
_EIGHT_BIT, _FULL_PRECISION = Tile(64, 64, GROUP, 4, 4), Tile(32, 64, 32, 4, 2)
BULK_ROWS = 256
"""More rows than this are not split."""


def linear(
    input: Tensor,
    packed: Packed,
    activation_bits: int,
    expert_ends: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    bits = packed.bits if packed.bits in (32, FP8) else activation_bits
    x, x_scales = activations(input, bits)
    (rows, inputs), outputs, experts = x.shape, packed.storage[0].shape[1], packed.experts
    tile = _tile(bits, rows // experts)
    parts = _parts(outputs * experts, inputs)
    split = parts > 1 and rows <= BULK_ROWS
    extras = [None if each is None else aligned(each) for each in (bias, residual)]
    out = input.new_empty(rows, packed.outputs, dtype=torch.float32)
    sums = out.new_empty(parts, *out.shape) if split else out
    # An expert's last tile may be part empty, so each can need one more.
    grid = outputs // tile.COLUMNS, -(-rows // tile.TOKENS) + min(experts, rows) - 1, parts if split else 1
    shape = {"WIDTH": packed.outputs, "OUTPUTS": outputs, "INPUTS": inputs, "EXPERTS": experts}
    options = {"BITS": packed.bits, "PARTS": parts, "SPLIT": split, "PADDED_EXPERTS": power_of_two(experts)}
    operands = x, x_scales, *packed.storage, expert_ends, *extras, sums, rows
    launch(_linear, grid if rows else (0,), *operands, **shape, **options, **tile._asdict())
    if split:
        launch_patches(_add_parts, rows, packed.outputs, sums, *extras, out, PARTS=parts)
    return out


def _tile(bits: int, rows: int) -> Tile:
    if bits != 16:
        return _FULL_PRECISION if bits == 32 else _EIGHT_BIT
    return BULK if rows > BULK_ROWS else DECODING


def _parts(outputs: int, inputs: int) -> int:
    strides = inputs // STRIDE
    most = min(8, strides // 3, _BUSY_OUTPUTS // outputs)
    return max((count for count in range(1, most + 1) if strides % count == 0), default=1)


@kernel
def _linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    expert_ends: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BITS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLIT: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The tile is transposed: weights are then the left operand, which tensor cores take from registers."""
    expert, first, end = 0, tl.program_id(1) * TOKENS, rows
    if expert_ends is not None:
        expert, first, end = _expert_tile(expert_ends, EXPERTS, PADDED_EXPERTS, TOKENS)
    if first >= end:
        return
    token = (first + tl.arange(0, TOKENS)).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    read, weight_row = tl.minimum(token, end - 1), (expert * OUTPUTS + column).to(tl.int64)
    LENGTH: tl.constexpr = INPUTS // PARTS

    total = tl.zeros((COLUMNS, TOKENS), tl.float32)
    for part in range(1 if SPLIT else PARTS):
        partial = tl.zeros((COLUMNS, TOKENS), tl.float32)
        for step in range(LENGTH // STEP):
            start = (tl.program_id(2) + part) * LENGTH + step * STEP
            right = tl.load(x + read[None, :] * INPUTS + (start + tl.arange(0, STEP))[:, None])
            if x_scales is None:
                left = load_weights(levels, scales, weight_row, start, INPUTS, BITS, STEP)
                partial = product(left.to(right.dtype), right, partial)
            else:
                within_group = tl.dot(load_levels(levels, weight_row, start, INPUTS, BITS, STEP), right)
                scale = tl.load(scales + weight_row * (INPUTS // _GROUP) + start // _GROUP).to(tl.float32)
                x_scale = tl.load(x_scales + read * (INPUTS // _GROUP) + start // _GROUP)
                partial = tl.fma(within_group.to(tl.float32), scale[:, None] * x_scale[None, :], partial)
        total += partial

    cell = token[None, :] * WIDTH + column[:, None]
    exists = (token[None, :] < end) & (column[:, None] < WIDTH)
    if SPLIT:
        tl.store(out + tl.program_id(2) * rows * WIDTH + cell, total, exists)
    else:
        _finish(total, bias, residual, out, cell, column[:, None], exists, WIDTH)


@triton.jit
def _expert_tile(
    ends: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> Any:
    """This program's expert, its first row, and the end of that expert's rows."""
    each = tl.arange(0, PADDED_EXPERTS)
    end = tl.load(ends + each, each < EXPERTS, other=0).to(tl.int32)
    start = tl.load(ends + each - 1, (each > 0) & (each < EXPERTS), other=0).to(tl.int32)
    tiles = tl.cdiv(end - start, TOKENS)
    own_tile = tl.program_id(1) - (tl.cumsum(tiles, 0) - tiles)
    mine = ((own_tile >= 0) & (own_tile < tiles)).to(tl.int32)
    return tl.sum(mine * each), tl.sum(mine * (start + own_tile * TOKENS)), tl.sum(mine * end)


@triton.jit
def _finish(
    total: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    cell: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if bias is not None:
        total += tl.load(bias + column, column < WIDTH)
    if residual is not None:
        total += tl.load(residual + cell, exists)
    tl.store(out + cell, total, exists)


@kernel
def _add_parts(
    sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(sums + (part * rows + row) * WIDTH + column, exists)
    _finish(total, bias, residual, out, row * WIDTH + column, column, exists, WIDTH)
