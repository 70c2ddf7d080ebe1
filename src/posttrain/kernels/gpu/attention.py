"""Attention over the KV cache, and its gradients.

Decoding and scoring use one tile shape, and keys are divided into blocks by position. A block that a query
cannot see multiplies its sums by exactly 1 and adds exactly 0, so its result does not depend on the other
queries in its tile. The gradients use no atomic sums: one kernel does queries, and another keys and values.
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
_BUSY_PROGRAMS = 2048


def tile_side(padded_width: int, dtype: torch.dtype) -> int:
    """The queries, and the keys, whose tiles fit in the shared memory of any card."""
    return max(16, min(64, 16384 // (padded_width * dtype.itemsize) // (2 if dtype == torch.float32 else 1)))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slot_mapping: Tensor,
    shape: Attention,
    cache: Tensor,
    block_table: Tensor | None = None,
) -> Tensor:
    (_, kv_heads, slots, cached), rows, head_dim = cache.shape, len(queries), shape.head_dim
    layout = {"HEAD": head_dim, "CACHED": cached, "KV_HEADS": kv_heads}
    if block_table is None:  # Sampler and learner then run the same compiled kernel.
        block_table = torch.arange(slots // BLOCK, dtype=torch.int32, device=cache.device)
    where = aligned(slot_mapping), aligned(block_table), cache, slots
    launch_patches(_store, rows, keys.shape[1], *by_rows(keys), *by_rows(values), *where, **layout)

    sharing, padded = queries.shape[1] // keys.shape[1], power_of_two(head_dim, 16)
    side = tile_side(padded, cache.dtype)
    lanes = max(side, power_of_two(sharing))
    span = max(1, min(lanes // sharing, rows * kv_heads // _BUSY_PROGRAMS))
    out = queries.new_empty(queries.shape)
    tile = {"SHARING": sharing, "PADDED": padded, "LANES": lanes, "KEYS": side, "num_stages": 2}
    rule = {"WINDOW": shape.window, "SCALE": shape.scale, "CAP": shape.soft_cap}
    operands = aligned(queries), *where, out, rows, span
    launch(_attend, (-(-rows // span), kv_heads), *operands, **layout, **tile, **rule)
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
    slot = tl.load(slot_mapping + 4 * row + 2, row < rows) + tl.load(slot_mapping + 4 * row + 3, row < rows)
    slot = _physical(block_table, slot, row < rows)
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


@kernel
def _attend(
    queries: tl.tensor,
    slot_mapping: tl.tensor,
    block_table: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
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
    """A program takes `span` rows, one sequence's run at a time. A lane is one row's query for one head."""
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
        peak, mass = tl.full((LANES,), MASKED, tl.float32), tl.zeros((LANES,), tl.float32)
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
            new_peak = tl.maximum(peak, tl.max(tl.where(seen, scores, MASKED), 1))
            weights = tl.where(seen, tl.exp(scores - new_peak[:, None]), 0.0)
            decay = tl.exp(peak - new_peak)
            peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
            value = tl.load(values + cached, stored, other=0.0)
            total = product(weights.to(value.dtype), value, total * decay[:, None])
        tl.store(out + cell, total / mass[:, None], exists)
        first += count


def attend_backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    slot_mapping: Tensor,
    shape: Attention,
    gradient: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    for_queries, for_keys, for_values = (gradient.new_empty(each.shape) for each in inputs)
    rows, head_dim = len(slot_mapping), shape.head_dim
    heads, kv_heads = for_queries.shape[1] // head_dim, for_keys.shape[1] // head_dim
    padded = power_of_two(head_dim, 16)
    side = tile_side(padded, dtype)
    constants = {"HEAD": head_dim, "HEADS": heads, "KV_HEADS": kv_heads, "PADDED": padded, "SIDE": side}
    constants |= {"num_stages": 2 if padded * dtype.itemsize <= 256 else 1}
    rule = {"WINDOW": shape.window, "SCALE": shape.scale, "CAP": shape.soft_cap}
    log_masses, mean_gradients = gradient.new_empty(heads, rows), gradient.new_empty(heads, rows)
    operands = *(aligned(each.to(dtype)) for each in (*inputs, gradient)), aligned(slot_mapping)
    shared = *operands, log_masses, mean_gradients, rows
    prompt_rows, last_rows = _extents(slot_mapping)
    tiles = -(-rows // side)
    launch(_for_queries, (tiles, heads), *shared, prompt_rows, for_queries, **constants, **rule)
    launch(_for_keys, (tiles, kv_heads), *shared, last_rows, for_keys, for_values, **constants, **rule)
    return for_queries, for_keys, for_values


def _extents(slot_mapping: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, where its prompt's rows start, and where the rows that see it end. Slots only rise."""
    prompt_slot, prompt_length, own_slot, _ = slot_mapping.T.contiguous()
    continues = prompt_length > 0
    family = torch.where(continues, prompt_slot, own_slot)
    own_end, family_end = (
        torch.searchsorted(each, own_slot, right=True, out_int32=True) for each in (own_slot, family)
    )
    return torch.searchsorted(own_slot, family, out_int32=True), torch.where(continues, own_end, family_end)


@triton.jit
def _cells(
    row: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
) -> Any:
    inner = tl.arange(0, PADDED)[None, :]
    return (row[:, None].to(tl.int64) * HEADS + head) * HEAD + inner, (row[:, None] < end) & (inner < HEAD)


@triton.jit
def _causal_mask(
    slot_mapping: tl.tensor,
    query: tl.tensor,
    query_end: tl.tensor,
    key: tl.tensor,
    key_end: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """`query` and `key` are rows, shaped to broadcast against each other."""
    asks, answers = query < query_end, key < key_end
    query_slots, key_slots = slot_mapping + 4 * query, slot_mapping + 4 * key
    prompt_length = tl.load(query_slots + 1, asks, other=0)
    key_slot = tl.load(key_slots + 2, answers, other=-2)
    prompt_slot = tl.where(prompt_length > 0, tl.load(query_slots, asks), -1)
    seen = (key_slot == prompt_slot) | (
        (key_slot == tl.load(query_slots + 2, asks, other=-1)) & (key <= query)
    )
    if WINDOW:
        position = prompt_length + tl.load(query_slots + 3, asks)
        seen &= tl.load(key_slots + 1, answers) + tl.load(key_slots + 3, answers) > position - WINDOW
    return seen


@triton.jit
def _slope(scores: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> Any:
    """Returns the derivative of a score with respect to the dot product of its query and key."""
    slope = SCALE
    if CAP != 0:
        slope = SCALE * (1 - scores * scores / (CAP * CAP))
    return slope


@kernel
def _for_queries(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gradients: tl.tensor,
    slot_mapping: tl.tensor,
    log_masses: tl.tensor,
    mean_gradients: tl.tensor,
    rows: tl.tensor,
    prompt_rows: tl.tensor,
    out: tl.tensor,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    SIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """The tile's keys are its first row's prompt, and the rows from that row's sequence on.

    The first sweep over them finds each softmax's mass and mean gradient, which the second needs.
    """
    first, head = tl.program_id(0) * SIDE, tl.program_id(1)
    row, end = first + tl.arange(0, SIDE), tl.minimum(first + SIDE, rows)
    cell, exists = _cells(row, rows, head, HEADS, HEAD, PADDED)
    query, gradient = tl.load(queries + cell, exists, other=0.0), tl.load(gradients + cell, exists, other=0.0)
    prompt_start, prompt_length = tl.load(prompt_rows + first), tl.load(slot_mapping + 4 * first + 1)
    own_start, prompt_blocks = first - tl.load(slot_mapping + 4 * first + 3), tl.cdiv(prompt_length, SIDE)

    peak, total = tl.full((SIDE,), MASKED, tl.float32), tl.zeros((SIDE, PADDED), tl.float32)
    mass, mean = tl.zeros((SIDE,), tl.float32), tl.zeros((SIDE,), tl.float32)
    for sweep in tl.static_range(2):
        for block in range(prompt_blocks + tl.cdiv(end - own_start, SIDE)):
            in_prompt = block < prompt_blocks
            start = tl.where(in_prompt, prompt_start, own_start - prompt_blocks * SIDE) + block * SIDE
            key_row = start + tl.arange(0, SIDE)
            key_end = tl.where(in_prompt, prompt_start + prompt_length, end)
            key_cell, stored = _cells(key_row, key_end, head // (HEADS // KV_HEADS), KV_HEADS, HEAD, PADDED)
            key = tl.load(keys + key_cell, stored, other=0.0)
            scores = scores_of(query, key, SCALE, CAP)
            for_weights = scores_of(gradient, tl.load(values + key_cell, stored, other=0.0), 1.0, 0)
            seen = _causal_mask(slot_mapping, row[:, None], rows, key_row[None, :], key_end, WINDOW)
            if sweep == 0:
                new_peak = tl.maximum(peak, tl.max(tl.where(seen, scores, MASKED), 1))
                weights = tl.where(seen, tl.exp(scores - new_peak[:, None]), 0.0)
                decay = tl.exp(peak - new_peak)
                peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
                mean = mean * decay + tl.sum(weights * for_weights, 1)
            else:
                for_scores = tl.exp(scores - peak[:, None]) * (for_weights - mean[:, None])
                for_scores = tl.where(seen, for_scores * _slope(scores, SCALE, CAP), 0.0)
                total = product(for_scores.to(key.dtype), key, total)
        if sweep == 0:
            peak, mean = peak + tl.log(mass), mean / mass
    tl.store(log_masses + head * rows + row, peak, row < rows)
    tl.store(mean_gradients + head * rows + row, mean, row < rows)
    tl.store(out + cell, total, exists)


@kernel
def _for_keys(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gradients: tl.tensor,
    slot_mapping: tl.tensor,
    log_masses: tl.tensor,
    mean_gradients: tl.tensor,
    rows: tl.tensor,
    last_rows: tl.tensor,
    keys_out: tl.tensor,
    values_out: tl.tensor,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    SIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    first, kv_head = tl.program_id(0) * SIDE, tl.program_id(1)
    key_row = first + tl.arange(0, SIDE)
    key_cell, stored = _cells(key_row, rows, kv_head, KV_HEADS, HEAD, PADDED)
    key, value = tl.load(keys + key_cell, stored, other=0.0), tl.load(values + key_cell, stored, other=0.0)
    end = tl.max(tl.load(last_rows + key_row, key_row < rows, other=0))

    for_key, for_value = tl.zeros((SIDE, PADDED), tl.float32), tl.zeros((SIDE, PADDED), tl.float32)
    for sharer in range(HEADS // KV_HEADS):
        head = kv_head * (HEADS // KV_HEADS) + sharer
        for start in range(first, end, SIDE):
            row = start + tl.arange(0, SIDE)
            cell, exists = _cells(row, end, head, HEADS, HEAD, PADDED)
            query = tl.load(queries + cell, exists, other=0.0)
            gradient = tl.load(gradients + cell, exists, other=0.0)
            log_mass = tl.load(log_masses + head * rows + row, row < end, other=0.0)
            mean = tl.load(mean_gradients + head * rows + row, row < end, other=0.0)
            scores = scores_of(key, query, SCALE, CAP)
            seen = _causal_mask(slot_mapping, row[None, :], end, key_row[:, None], rows, WINDOW)
            weights = tl.where(seen, tl.exp(scores - log_mass[None, :]), 0.0)
            for_value = product(weights.to(query.dtype), gradient, for_value)
            for_scores = (
                weights * (scores_of(value, gradient, 1.0, 0) - mean[None, :]) * _slope(scores, SCALE, CAP)
            )
            for_key = product(for_scores.to(query.dtype), query, for_key)
    tl.store(keys_out + key_cell, for_key, stored)
    tl.store(values_out + key_cell, for_value, stored)
