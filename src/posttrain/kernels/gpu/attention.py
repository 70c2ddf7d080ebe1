"""Attention over the KV cache.

Decoding and scoring use one tile shape, and keys are divided into blocks by position. A block that a query
cannot see multiplies its sums by exactly 1 and adds exactly 0, so its result does not depend on the other
queries in its tile.

A few long sequences would leave most of a card idle, so runs of keys are dealt out in turn to strands. Each
strand is summed from zero and the strands are merged in order, whether one program does them all or each has
its own. An empty strand changes no bit.
"""

from typing import Any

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

MASKED = tl.constexpr(-1e30)
_BLOCK = tl.constexpr(BLOCK)
_STRANDS, _RUN = tl.constexpr(8), tl.constexpr(256)
_FEW_PROGRAMS, _BUSY_PROGRAMS = 256, 2048


def tile_side(padded_width: int, dtype: torch.dtype) -> int:
    """The queries, and the keys, whose tiles fit in the shared memory of any card."""
    return max(16, min(64, 16384 // (padded_width * dtype.itemsize) // (2 if dtype == torch.float32 else 1)))


def locate(slot_mapping: Tensor, cache: Tensor, block_table: Tensor | None) -> tuple[Any, ...]:
    """Returns the arguments by which a kernel finds a token's place in the cache."""
    slots = cache.shape[2]
    if block_table is None:  # Sampler and learner then run the same compiled kernel.
        block_table = torch.arange(slots // BLOCK, dtype=torch.int32, device=cache.device)
    return aligned(slot_mapping), aligned(block_table), cache, slots


def layout_of(cache: Tensor, shape: Attention) -> dict[str, int]:
    return {"HEAD": shape.head_dim, "CACHED": cache.shape[3], "KV_HEADS": cache.shape[1]}


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slot_mapping: Tensor,
    shape: Attention,
    cache: Tensor,
    block_table: Tensor | None = None,
) -> Tensor:
    where = locate(slot_mapping, cache, block_table)
    launch_patches(_store, *keys.shape, *by_rows(keys), *by_rows(values), *where, **layout_of(cache, shape))
    return attend_to_cache(queries, where, shape, torch.float32)


def attend_to_cache(queries: Tensor, where: tuple[Any, ...], shape: Attention, dtype: torch.dtype) -> Tensor:
    """`where` is from `locate`, and the rows' own keys and values are in the cache already."""
    cache, rows, heads = where[2], len(queries), queries.shape[1] // shape.head_dim
    kv_heads, padded = cache.shape[1], power_of_two(shape.head_dim, 16)
    sharing, side = heads // kv_heads, tile_side(padded, cache.dtype)
    lanes = max(side, power_of_two(sharing))
    span = max(1, min(lanes // sharing, rows * kv_heads // _BUSY_PROGRAMS))
    out, sums, norms = queries.new_empty(queries.shape, dtype=dtype), None, None
    if split := rows * kv_heads <= _FEW_PROGRAMS:
        shapes = (_STRANDS.value, *queries.shape), (_STRANDS.value, rows * heads, 2)
        sums, norms = (queries.new_empty(each, dtype=torch.float32) for each in shapes)
    tile = {"SHARING": sharing, "PADDED": padded, "LANES": lanes, "KEYS": side, "num_stages": 2}
    rule = {"WINDOW": shape.window, "SCALE": shape.scale, "CAP": shape.soft_cap}
    grid = -(-rows // span), kv_heads, _STRANDS.value if split else 1
    operands = aligned(queries), *where, sums if split else out, norms, rows, span
    launch(_attend, grid, *operands, **layout_of(cache, shape), **tile, **rule)
    if split:
        launch_patches(_merge_strands, rows * heads, shape.head_dim, sums, norms, out)
    return out


@triton.jit
def _physical(block_table: tl.tensor, slot: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(block_table + slot // _BLOCK, exists, other=0) * _BLOCK + slot % _BLOCK


@triton.jit
def own_slot_of(slot_mapping: tl.tensor, block_table: tl.tensor, row: tl.tensor, exists: tl.tensor) -> Any:
    slot = tl.load(slot_mapping + 4 * row + 2, exists) + tl.load(slot_mapping + 4 * row + 3, exists)
    return _physical(block_table, slot, exists)


@kernel
def _store(
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    slot_mapping: tl.tensor,
    block_table: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD: tl.constexpr,
    CACHED: tl.constexpr,
    KV_HEADS: tl.constexpr,
) -> None:
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    slot = own_slot_of(slot_mapping, block_table, row, row < rows)
    cell = cache + ((column // HEAD).to(tl.int64) * slots + slot) * CACHED + column % HEAD
    tl.store(cell, tl.load(keys + row * key_stride + column, exists), exists)
    cell += slots.to(tl.int64) * KV_HEADS * CACHED
    tl.store(cell, tl.load(values + row * value_stride + column, exists), exists)


@triton.jit
def scores_of(left: tl.tensor, right: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    scores = product(left, right.trans(), tl.zeros((left.shape[0], right.shape[0]), tl.float32)) * SCALE
    if CAP != 0:
        scores = tanh(scores / CAP) * CAP
    return scores


@triton.jit
def _blocks_before(position: tl.tensor, strand: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """How many of a strand's blocks of keys begin before `position`."""
    into_run = tl.minimum(tl.maximum(position % (_STRANDS * _RUN) - strand * _RUN, 0), _RUN)
    return position // (_STRANDS * _RUN) * (_RUN // KEYS) + tl.cdiv(into_run, KEYS)


@triton.jit
def _merged(peak: tl.tensor, mass: tl.tensor, other_peak: tl.tensor, other_mass: tl.tensor) -> Any:
    """Returns the peak and the mass of two softmaxes as one, and the factor of each one's sums."""
    higher = tl.maximum(peak, other_peak)
    factor, other_factor = tl.exp(peak - higher), tl.exp(other_peak - higher)
    return higher, mass * factor + other_mass * other_factor, factor, other_factor


@kernel
def _attend(
    queries: tl.tensor,
    slot_mapping: tl.tensor,
    block_table: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    HEAD: tl.constexpr,
    CACHED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """A program takes `span` rows, one sequence at a time. A lane is one row's query for one head.

    With `norms`, it takes one strand, and writes that strand's sums, peaks and masses for `_merge_strands`.
    """
    kv_head, inner, lane = tl.program_id(1), tl.arange(0, PADDED)[None, :], tl.arange(0, LANES)
    keys = cache + kv_head.to(tl.int64) * slots * CACHED
    values = keys + slots.to(tl.int64) * KV_HEADS * CACHED
    first = tl.program_id(0) * span
    end = tl.minimum(first + span, rows)
    while first < end:
        prompt_slot, prompt_length = tl.load(slot_mapping + 4 * first), tl.load(slot_mapping + 4 * first + 1)
        own_slot, index = tl.load(slot_mapping + 4 * first + 2), tl.load(slot_mapping + 4 * first + 3)
        offset = lane // SHARING
        row = first + offset
        follows = tl.load(slot_mapping + 4 * row + 2, row < end, other=-1) == own_slot
        follows &= tl.load(slot_mapping + 4 * row + 3, row < end, other=-1) == index + offset
        count = tl.min(tl.where(follows, LANES // SHARING, offset))
        position, stop = prompt_length + index + offset, prompt_length + index + count

        head = (row.to(tl.int64) * KV_HEADS + kv_head) * SHARING + lane % SHARING
        cell, exists = head[:, None] * HEAD + inner, (offset < count)[:, None] & (inner < HEAD)
        query = tl.load(queries + cell, exists, other=0.0).to(cache.dtype.element_ty)
        whole_peak, whole_mass = tl.full((LANES,), MASKED, tl.float32), tl.zeros((LANES,), tl.float32)
        whole = tl.zeros((LANES, PADDED), tl.float32)
        for turn in range(tl.minimum(tl.cdiv(stop, _RUN), _STRANDS) if norms is None else 1):
            strand = tl.program_id(2) + turn
            peak, mass = tl.full((LANES,), MASKED, tl.float32), tl.zeros((LANES,), tl.float32)
            total = tl.zeros((LANES, PADDED), tl.float32)
            earliest = 0
            if WINDOW:
                earliest = _blocks_before(
                    tl.maximum(stop - count + 1 - WINDOW, 0) // KEYS * KEYS, strand, KEYS
                )
            for block in range(earliest, _blocks_before(stop, strand, KEYS)):
                runs_of_others = block * KEYS // _RUN * (_STRANDS - 1) + strand
                at = runs_of_others * _RUN + block * KEYS + tl.arange(0, KEYS)
                slot = tl.where(at < prompt_length, prompt_slot + at, own_slot + at - prompt_length)
                slot = _physical(block_table, slot, at < stop)
                cached, stored = slot[:, None] * CACHED + inner, (at < stop)[:, None] & (inner < HEAD)
                scores = scores_of(query, tl.load(keys + cached, stored, other=0.0), SCALE, CAP)
                seen = at[None, :] <= position[:, None]
                if WINDOW:
                    seen &= at[None, :] > position[:, None] - WINDOW
                new_peak = tl.maximum(peak, tl.max(tl.where(seen, scores, MASKED), 1))
                weights = tl.where(seen, tl.exp(scores - new_peak[:, None]), 0.0)
                decay = tl.exp(peak - new_peak)
                peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
                value = tl.load(values + cached, stored, other=0.0)
                total = product(weights.to(value.dtype), value, total * decay[:, None])
            if norms is None:
                whole_peak, whole_mass, earlier, later = _merged(whole_peak, whole_mass, peak, mass)
                whole = whole * earlier[:, None] + total * later[:, None]
            else:
                place = strand * rows * (KV_HEADS * SHARING) + head
                tl.store(out + place[:, None] * HEAD + inner, total, exists)
                tl.store(norms + 2 * place, peak, offset < count)
                tl.store(norms + 2 * place + 1, mass, offset < count)
        if norms is None:
            tl.store(out + cell, whole / whole_mass[:, None], exists)
        first += count


@kernel
def _merge_strands(
    sums: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    peak, mass = tl.full((ROWS, 1), MASKED, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    whole = tl.zeros((ROWS, COLUMNS), tl.float32)
    for strand in tl.static_range(_STRANDS):
        place = strand * rows + row
        own_peak, own_mass = (
            tl.load(norms + 2 * place, row < rows),
            tl.load(norms + 2 * place + 1, row < rows),
        )
        peak, mass, earlier, later = _merged(peak, mass, own_peak, own_mass)
        whole = whole * earlier + tl.load(sums + place * WIDTH + column, exists) * later
    tl.store(out + row * WIDTH + column, whole / mass, exists)
