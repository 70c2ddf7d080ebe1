"""Attention over the cache. One tile shape serves decoding and scoring, and keys lie in blocks by position.

A block that a query cannot see multiplies its sums by exactly 1 and adds exactly 0, so a query's result does
not depend on which others share its tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import BLOCK, Attention
from posttrain.kernels.gpu.common import (
    aligned,
    by_rows,
    kernel,
    launch,
    launch_patches,
    patch,
    power_of_two,
    product,
    tanh,
)

HIDDEN = tl.constexpr(-1e30)
_BLOCK = tl.constexpr(BLOCK)
_BUSY_PROGRAMS = 2048


def tile_side(padded_width: int, dtype: torch.dtype) -> int:
    """The queries, and the keys, whose tiles fit in the shared memory of any card."""
    return max(16, min(64, 16384 // (padded_width * dtype.itemsize) // (2 if dtype == torch.float32 else 1)))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    places: Tensor,
    shape: Attention,
    cache: Tensor,
    block_table: Tensor | None,
) -> Tensor:
    (_, key_heads, slots, cached), rows, width = cache.shape, len(queries), shape.head_width
    layout = {"HEAD": width, "CACHED": cached, "KEY_HEADS": key_heads}
    if block_table is None:  # Sampler and learner then run the same compiled kernel.
        block_table = torch.arange(slots // BLOCK, dtype=torch.int32, device=cache.device)
    where = aligned(places), aligned(block_table), cache, slots
    launch_patches(_store, rows, keys.shape[1], *by_rows(keys), *by_rows(values), *where, **layout)

    sharing, padded = queries.shape[1] // keys.shape[1], power_of_two(width, 16)
    side = tile_side(padded, cache.dtype)
    lanes = max(side, power_of_two(sharing))
    span = max(1, min(lanes // sharing, rows * key_heads // _BUSY_PROGRAMS))
    out = queries.new_empty(queries.shape)
    tile = {"SHARING": sharing, "PADDED": padded, "LANES": lanes, "KEYS": side, "num_stages": 2}
    rule = {"WINDOW": shape.window, "SCALE": shape.scale, "CAP": shape.soft_cap}
    operands = aligned(queries), *where, out, rows, span
    launch(_attend, (-(-rows // span), key_heads), *operands, **layout, **tile, **rule)
    return out


@triton.jit
def _physical(block_table: tl.tensor, slot: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(block_table + slot // _BLOCK, exists, other=0) * _BLOCK + slot % _BLOCK


@kernel
def _store(
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    places: tl.tensor,
    block_table: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD: tl.constexpr,
    CACHED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
) -> None:
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    slot = tl.load(places + 4 * row + 2, row < rows) + tl.load(places + 4 * row + 3, row < rows)
    slot = _physical(block_table, slot, row < rows)
    cell = cache + ((column // HEAD).to(tl.int64) * slots + slot) * CACHED + column % HEAD
    tl.store(cell, tl.load(keys + row * key_stride + column, exists), exists)
    cell += slots.to(tl.int64) * KEY_HEADS * CACHED
    tl.store(cell, tl.load(values + row * value_stride + column, exists), exists)


@triton.jit
def scores_of(left: tl.tensor, right: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    scores = product(left, right.trans(), tl.zeros((left.shape[0], right.shape[0]), tl.float32)) * SCALE
    if CAP != 0:
        scores = tanh(scores / CAP) * CAP
    return scores


@kernel
def _attend(
    queries: tl.tensor,
    places: tl.tensor,
    block_table: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    HEAD: tl.constexpr,
    CACHED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """A program takes `span` rows, one sequence's run at a time. A lane is one row's query for one head."""
    key_head, inner, lane = tl.program_id(1), tl.arange(0, PADDED)[None, :], tl.arange(0, LANES)
    keys = cache + key_head.to(tl.int64) * slots * CACHED
    values = keys + slots.to(tl.int64) * KEY_HEADS * CACHED
    first = tl.program_id(0) * span
    end = tl.minimum(first + span, rows)
    while first < end:
        prompt_slot, prompt_length = tl.load(places + 4 * first), tl.load(places + 4 * first + 1)
        own_slot, index = tl.load(places + 4 * first + 2), tl.load(places + 4 * first + 3)
        offset = lane // SHARING
        row = first + offset
        follows = tl.load(places + 4 * row + 2, row < end, other=-1) == own_slot
        follows &= tl.load(places + 4 * row + 3, row < end, other=-1) == index + offset
        count = tl.min(tl.where(follows, LANES // SHARING, offset))
        position, stop = prompt_length + index + offset, prompt_length + index + count

        head = (row.to(tl.int64) * KEY_HEADS + key_head) * SHARING + lane % SHARING
        cell, exists = head[:, None] * HEAD + inner, (offset < count)[:, None] & (inner < HEAD)
        query = tl.load(queries + cell, exists, other=0.0).to(cache.dtype.element_ty)
        peak, mass = tl.full((LANES,), HIDDEN, tl.float32), tl.zeros((LANES,), tl.float32)
        total = tl.zeros((LANES, PADDED), tl.float32)
        earliest = tl.maximum(prompt_length + index + 1 - WINDOW, 0) // KEYS * KEYS if WINDOW else 0
        for block in range(earliest, stop, KEYS):
            at = block + tl.arange(0, KEYS)
            slot = tl.where(at < prompt_length, prompt_slot + at, own_slot + at - prompt_length)
            slot = _physical(block_table, slot, at < stop)
            cached, stored = slot[:, None] * CACHED + inner, (at < stop)[:, None] & (inner < HEAD)
            scores = scores_of(query, tl.load(keys + cached, stored, other=0.0), SCALE, CAP)
            seen = at[None, :] <= position[:, None]
            if WINDOW:
                seen &= at[None, :] > position[:, None] - WINDOW
            new_peak = tl.maximum(peak, tl.max(tl.where(seen, scores, HIDDEN), 1))
            weights = tl.where(seen, tl.exp(scores - new_peak[:, None]), 0.0)
            decay = tl.exp(peak - new_peak)
            peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
            value = tl.load(values + cached, stored, other=0.0)
            total = product(weights.to(value.dtype), value, total * decay[:, None])
        tl.store(out + cell, total / mass[:, None], exists)
        first += count
