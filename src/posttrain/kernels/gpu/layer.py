"""A Llama-like layer in few launches, as a small kernel costs a decoding pass more than its arithmetic does.

Each kernel writes the type that the next one reads, and one kernel takes the heads from the first product to
the cache.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import DenseLayer, Norm
from posttrain.kernels.gpu import attention, rowwise
from posttrain.kernels.gpu.attention import own_slot_of
from posttrain.kernels.gpu.common import HALF, aligned, kernel, launch_patches, patch
from posttrain.kernels.gpu.linear import linear
from posttrain.kernels.gpu.rowwise import standardized


def run(
    layer: DenseLayer,
    hidden: Tensor,
    cos: Tensor,
    sin: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
    block_table: Tensor | None,
) -> Sequence[Tensor]:
    (qkv, output, gate_up, down), (first, second, *head_norms) = layer.products, layer.norms
    assert first is not None and second is not None
    shape, norm, bits = layer.attention, Norm(layer.epsilon, centred=False), layer.activation_bits
    narrow = HALF if bits == 16 else torch.float32

    projected = linear(rowwise.normalize(hidden, first, None, norm, narrow), qkv[0], bits, None, qkv[1])
    where = attention.locate(slot_mapping, cache, block_table)
    queries = hidden.new_empty(len(hidden), output[0].inputs, dtype=cache.dtype)
    weights = [None if each is None else aligned(each) for each in head_norms]
    launch_patches(
        _place_heads,
        projected.numel() // shape.head_dim,
        shape.head_dim,
        *(projected, *weights, aligned(cos), aligned(sin), queries, *where),
        HEADS=queries.shape[1] // shape.head_dim,
        KV_HEADS=cache.shape[1],
        CACHED=cache.shape[3],
        EPSILON=layer.epsilon,
    )
    attended = attention.attend_to_cache(queries, where, shape, narrow)
    middle = linear(attended, output[0], bits, None, output[1], hidden)
    inner = linear(rowwise.normalize(middle, second, None, norm, narrow), gate_up[0], bits, None, gate_up[1])
    gated = rowwise.activate(layer.activation, inner, True, None, narrow)
    return projected, attended, middle, inner, linear(gated, down[0], bits, None, down[1], middle)


@kernel
def _place_heads(
    projected: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    queries: tl.tensor,
    slot_mapping: tl.tensor,
    block_table: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CACHED: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """Normalises and rotates queries and keys, and stores keys and values. A row is one head of one token."""
    row, column, exists = patch(rows, WIDTH, ROWS, COLUMNS)
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    opposite = tl.where(column < WIDTH // 2, column + WIDTH // 2, column - WIDTH // 2)
    given = tl.load(projected + row * WIDTH + column, exists, other=0.0)
    x, partner = given, tl.load(projected + row * WIDTH + opposite, exists)
    if query_norm is not None:
        x, factor = standardized(given, exists, WIDTH, EPSILON, False)
        weight = tl.where(head < HEADS, query_norm, key_norm)
        x *= tl.load(weight + column, exists)
        partner = partner * factor * tl.load(weight + opposite, exists)
    turned, angle = tl.where(column < WIDTH // 2, -partner, partner), token * WIDTH + column
    rotated = x * tl.load(cos + angle, exists) + turned * tl.load(sin + angle, exists)
    tl.store(queries + (token * HEADS + head) * WIDTH + column, rotated, exists & (head < HEADS))
    # The cache holds every key head and then every value head, which is their order here.
    cell = ((head - HEADS) * slots + own_slot_of(slot_mapping, block_table, token, row < rows)) * CACHED
    tl.store(
        cache + cell + column, tl.where(head < HEADS + KV_HEADS, rotated, given), exists & (head >= HEADS)
    )
