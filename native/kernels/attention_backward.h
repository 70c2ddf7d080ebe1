// Attention's gradients. Every key must be one of the batch's own rows, and a prompt's rows must be
// followed by those of the sequences that share it. Such a family is one task, so its sums have one order.
#pragma once

#include "attention.h"

namespace posttrain {
namespace {

POSTTRAIN_INLINE Index family_of(TokenSlots token) { return token.prompt_length ? token.prompt_slot : token.own_slot; }

// gradients[key] += the sum over queries of weights[query][key] * vectors[query].
inline void spread(const QueryTile& tile, const float* weights, const float* vectors, float* gradients) {
    const Index padded = tile.heads.padded;
    for (const QueryTile::Run& run : tile)
        for (Index at = 0; at < padded; at += kLanes)
            multiply_floats({weights + run.query * tile.stride + run.position + run.from, 1, tile.stride},
                            run.to - run.from, run.queries, vectors + run.query * padded + at, padded,
                            gradients + (run.slot + run.from) * padded + at, padded, true);
}

// Turns the gradients of a query's probabilities into those of its raw scores.
inline void softmax_backward(const Attention& attention, QueryTile::Extent extent, const float* probabilities,
                             const float* slopes, float* gradients) {
    Floats sums = 0.0f;
    for (Index at = extent.from; at < extent.to; at += kLanes)
        sums = fma(load(probabilities + at), load(gradients + at), sums);
    const float mean = sum_of(sums);
    for (Index at = extent.from; at < extent.to; at += kLanes) {
        const Floats gradient = load(probabilities + at) * (load(gradients + at) - mean) * attention.scale;
        store(gradients + at, attention.soft_cap != 0 ? gradient * load(slopes + at) : gradient);
    }
}

struct AttentionGradients {
    Input output;
    Output queries, keys, values;
};

// `attention.slot_mapping` counts slots from the start of this family.
void family_backward(const Attention& attention, Index first, Index end, Index head,
                     const AttentionGradients& gradients) {
    const Heads heads(attention);
    Index slots = 0;
    for (Index row = first; row < end; ++row)
        slots = greatest(slots, round_up(kLanes, slot_of(attention.slot_mapping[row]) + 1));
    const Index size = slots * heads.padded, column = head * heads.width;
    const Scratch<float> memory(5 * size);
    std::memset(memory, 0, 5 * size * sizeof(float));
    float *keys_by_lane = memory, *keys_by_slot = memory + size, *values_by_lane = memory + 2 * size;
    float *key_gradients = memory + 3 * size, *value_gradients = memory + 4 * size;
    for (Index row = first; row < end; ++row) {
        const Index slot = slot_of(attention.slot_mapping[row]);
        store_by_lane(attention.keys[row] + column, heads, keys_by_lane, slot);
        store_by_slot(attention.keys[row] + column, heads, keys_by_slot, slot);
        store_by_lane(attention.values[row] + column, heads, values_by_lane, slot);
    }
    for (Index row = first, next; row < end; row = next) {
        next = QueryTile::end_of(attention, row, end);
        const QueryTile tile(attention, row, next, head);
        const Scratch<float> queries(tile.queries * heads.padded), incoming(tile.queries * heads.padded);
        const Scratch<float> probabilities(tile.queries * tile.stride), scores(tile.queries * tile.stride),
            slopes(tile.stride);
        tile.gather(attention.queries, queries);
        tile.gather(gradients.output, incoming);
        tile.score<float>(queries, keys_by_lane, probabilities);
        tile.score<float>(incoming, values_by_lane, scores);
        for (Index query = 0; query < tile.queries; ++query) {
            float *weights = probabilities + query * tile.stride, *score_gradients = scores + query * tile.stride;
            tile.softmax(weights, query, slopes);
            softmax_backward(attention, tile.clear_hidden(score_gradients, query), weights, slopes, score_gradients);
        }
        spread(tile, probabilities, incoming, value_gradients);
        spread(tile, scores, queries, key_gradients);
        tile.mix<float>(scores, keys_by_slot, queries);
        tile.scatter(queries, gradients.queries);
    }
    for (Index row = first; row < end; ++row) {
        const Index at = slot_of(attention.slot_mapping[row]) * heads.padded;
        std::memcpy(gradients.keys[row] + column, key_gradients + at, heads.width * sizeof(float));
        std::memcpy(gradients.values[row] + column, value_gradients + at, heads.width * sizeof(float));
    }
}

void attend_backward(Attention attention, Input output_gradient, Output queries, Output keys, Output values) {
    const Index rows = attention.queries.count, kv_heads = Heads(attention).kv_heads;
    const Scratch<Index> starts(rows + 1);
    const Scratch<TokenSlots> slot_mapping(rows);
    Index families = 0;
    for (Index row = 0; row < rows; ++row) {
        const TokenSlots token = attention.slot_mapping[row];
        const std::int32_t base = family_of(token);
        if (row == 0 || base != family_of(attention.slot_mapping[row - 1])) starts[families++] = row;
        slot_mapping[row] = {0, token.prompt_length, token.own_slot - base, token.own_index};
    }
    starts[families] = rows;
    attention.slot_mapping = slot_mapping;
    in_parallel(kv_heads * families, [&](Index task) {
        family_backward(attention, starts[task % families], starts[task % families + 1], task / families,
                        {output_gradient, queries, keys, values});
    });
}

}  // namespace
}  // namespace posttrain
