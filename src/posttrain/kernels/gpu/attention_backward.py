"""The gradients of attention, with no atomic sums: one kernel does queries, and another keys and values."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import Attention
from posttrain.kernels.gpu.attention import MASKED, scores_of, tile_side
from posttrain.kernels.gpu.common import aligned, kernel, launch, power_of_two, product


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
