"""Products by packed weights. The order of each sum is fixed by the matrix's shape alone.

A narrow matrix has too few tiles to fill a card while decoding, so its inputs are cut into parts. Each part
is summed from zero and the parts are added in order, whether one program does them all or each has its own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import FP8, GROUP, Packed
from posttrain.kernels.gpu import quantize
from posttrain.kernels.gpu.common import aligned, kernel, launch, launch_patches, patch, power_of_two, product
from posttrain.kernels.gpu.quantize import STRIDE, load_levels, load_weights

_GROUP = tl.constexpr(GROUP)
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
    expert_ends: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    bits = packed.bits if packed.bits in (32, FP8) else activation_bits
    x, x_scales = quantize.activations(input, bits)
    (rows, inputs), outputs, experts = x.shape, packed.storage[0].shape[1], packed.experts
    tile = _tile(bits, rows // experts)
    parts = _parts(outputs * experts, inputs)
    split = parts > 1 and rows <= BULK_ROWS
    extras = [None if each is None else aligned(each) for each in (bias, residual)]
    out = input.new_empty(rows, packed.outputs)
    sums = input.new_empty(parts, *out.shape) if split else out
    # An expert's last tile may be part empty, so each can need one more.
    grid = outputs // tile.COLUMNS, -(-rows // tile.TOKENS) + min(experts, rows) - 1, parts if split else 1
    shape = {"WIDTH": packed.outputs, "OUTPUTS": outputs, "INPUTS": inputs, "EXPERTS": experts}
    options = {"BITS": packed.bits, "PARTS": parts, "SPLIT": split, "SEATS": power_of_two(experts)}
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
    SEATS: tl.constexpr,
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
        expert, first, end = _expert_tile(expert_ends, EXPERTS, SEATS, TOKENS)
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
def _expert_tile(ends: tl.tensor, EXPERTS: tl.constexpr, SEATS: tl.constexpr, TOKENS: tl.constexpr) -> Any:
    """This program's expert, its first row, and the end of that expert's rows."""
    each = tl.arange(0, SEATS)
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
