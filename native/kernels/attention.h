// Causal attention over a shared prompt and a sequence's own tokens.
//
// Scores are laid out by absolute position, the softmax takes two passes, and both products are single
// chains of fused multiply-adds. A masked key adds an exact zero. So a query gets the same bits whether
// it is decoded alone or scored in bulk, and wherever its prompt ends.
#pragma once

#include "tiles.h"

namespace posttrain {
namespace {

constexpr Index kQueryRows = 8;  // tokens that read their keys together
constexpr float kMasked = -__builtin_inff();

struct Heads {
    Index width, padded, kv_heads, sharing;  // `sharing` query heads read each KV head
    explicit Heads(const Attention& attention)
        : width(attention.head_width),
          padded(round_up(kLanes, width)),
          kv_heads(attention.keys.width / width),
          sharing(attention.queries.width / attention.keys.width) {}
};

POSTTRAIN_INLINE Index position_of(TokenSlots token) { return token.prompt_length + token.own_index; }
POSTTRAIN_INLINE Index slot_of(TokenSlots token) { return token.own_slot + token.own_index; }

// Maps the slots of the slot mapping to those of the cache, in blocks of 16. Without a table they are the same.
struct BlockTable {
    const std::int32_t* blocks = nullptr;

    POSTTRAIN_INLINE Index physical(Index slot) const {
        return blocks ? blocks[slot / kLanes] * kLanes + slot % kLanes : slot;
    }

    // How many slots from `slot` on lie side by side in the cache, up to `most`.
    POSTTRAIN_INLINE Index adjacent(Index slot, Index most) const {
        if (!blocks) return most;
        Index count = kLanes - slot % kLanes;
        while (count < most && physical(slot + count) == physical(slot) + count) count += kLanes;
        return least(count, most);
    }
};

// One head's vector for one token, stored for products that run along it ...
template <class T>
POSTTRAIN_INLINE void store_by_slot(const float* vector, const Heads& heads, T* memory, Index slot) {
    for (Index at = 0; at < heads.padded; at += kLanes)
        store(memory + slot * heads.padded + at, load(vector, at, heads.width));
}

// ... and for products that run across 16 tokens.
template <class T>
POSTTRAIN_INLINE void store_by_lane(const float* vector, const Heads& heads, T* memory, Index slot) {
    T* column = memory + slot / kLanes * kLanes * heads.padded + slot % kLanes;
    for (Index at = 0; at < heads.padded; at += kLanes) {
        T values[kLanes];
        store(values, load(vector, at, heads.width));
        for (Index i = 0; i < kLanes; ++i) column[(at + i) * kLanes] = values[i];
    }
}

// Up to kQueryRows consecutive tokens with one prompt, and the query heads of one key head.
class QueryTile {
   public:
    // Keys `from` to `to` of the run of slots at `slot`, whose first key has absolute position `position`.
    struct Run {
        Index query, queries, slot, position, from, to;
    };

    static Index end_of(const Attention& attention, Index first, Index limit) {
        const TokenSlots* slot_mapping = attention.slot_mapping;
        Index end = first + 1;
        while (end < least(limit, first + kQueryRows) &&
               slot_mapping[end].prompt_length == slot_mapping[first].prompt_length &&
               slot_mapping[end].prompt_slot == slot_mapping[first].prompt_slot)
            ++end;
        return end;
    }

    QueryTile(const Attention& attention, Index first, Index end, Index kv_head)
        : heads(attention),
          queries((end - first) * heads.sharing),
          attention_(attention),
          first_(first),
          kv_head_(kv_head) {
        const TokenSlots* slot_mapping = attention.slot_mapping;
        const Index prompt = slot_mapping[first].prompt_length;
        Index earliest = prompt, latest = 0;
        for (Index row = first; row < end; ++row) {
            earliest = least(earliest, oldest(position_of(slot_mapping[row])));
            latest = greatest(latest, position_of(slot_mapping[row]));
        }
        stride = round_up(kLanes, latest + 1) + kLanes;
        // The prompt is read once for all the tile's sequences.
        if (earliest < prompt) runs_[run_count_++] = {0, queries, slot_mapping[first].prompt_slot, 0, earliest, prompt};
        for (Index row = first, next; row < end; row = next) {
            for (next = row + 1; next < end && slot_mapping[next].own_slot == slot_mapping[row].own_slot &&
                                 slot_mapping[next].own_index == slot_mapping[next - 1].own_index + 1;)
                ++next;
            runs_[run_count_++] = {(row - first) * heads.sharing,
                                   (next - row) * heads.sharing,
                                   slot_mapping[row].own_slot,
                                   prompt,
                                   greatest(0, oldest(position_of(slot_mapping[row])) - prompt),
                                   slot_mapping[next - 1].own_index + 1};
        }
    }

    const Run* begin() const { return runs_; }
    const Run* end() const { return runs_ + run_count_; }

    // Where a query's vector is in a matrix of tokens by heads.
    template <class T>
    T* vector_in(Rows<T> matrix, Index query) const {
        return matrix[first_ + query / heads.sharing] +
               (kv_head_ * heads.sharing + query % heads.sharing) * heads.width;
    }

    void gather(Input matrix, float* vectors) const {
        for (Index query = 0; query < queries; ++query) store_by_slot(vector_in(matrix, query), heads, vectors, query);
    }

    void scatter(const float* vectors, Output matrix) const {
        for (Index query = 0; query < queries; ++query)
            std::memcpy(vector_in(matrix, query), vectors + query * heads.padded, heads.width * sizeof(float));
    }

    // scores[query][position] = vectors[query] . keys[position]. Masked positions are left with anything.
    template <class T>
    void score(const float* vectors, const T* keys_by_lane, float* scores, BlockTable table = {}) const {
        for (const Run& run : *this)
            for (Index at = run.from / kLanes * kLanes; at < run.to; at += kLanes)
                multiply_floats({vectors + run.query * heads.padded, heads.padded, 1}, run.queries, heads.width,
                                keys_by_lane + table.physical(run.slot + at) * heads.padded, kLanes,
                                scores + run.query * stride + run.position + at, stride, false);
    }

    // vectors[query] = the sum over positions of weights[query][position] * values[position].
    template <class T>
    void mix(const float* weights, const T* values_by_slot, float* vectors, BlockTable table = {}) const {
        constexpr Index kKeys = 64;  // so that values are fetched once for all their columns
        std::memset(vectors, 0, queries * heads.padded * sizeof(float));
        for (const Run& run : *this)
            for (Index from = run.from, count; from < run.to; from += count) {
                count = table.adjacent(run.slot + from, least(kKeys, run.to - from));
                const T* values = values_by_slot + table.physical(run.slot + from) * heads.padded;
                for (Index at = 0; at < heads.padded; at += kLanes)
                    multiply_floats({weights + run.query * stride + run.position + from, stride, 1}, run.queries, count,
                                    values + at, heads.padded, vectors + run.query * heads.padded + at, heads.padded,
                                    true);
            }
    }

    // The whole vectors of a query's row that hold its visible positions.
    struct Extent {
        Index from, to;
    };

    // Clears the positions of a query's row that it may not see.
    Extent clear_hidden(float* row, Index query) const {
        const Index position = position_of_query(query);
        fill_hidden(row, position, {0, stride}, 0);
        return {oldest(position) / kLanes * kLanes, round_up(kLanes, position + 1)};
    }

    // Turns a query's scores into probabilities. `slopes`, if given, gets the soft cap's derivative.
    void softmax(float* row, Index query, float* slopes = nullptr) const {
        const Extent extent = clear_hidden(row, query);
        const float cap = attention_.soft_cap;
        for (Index at = extent.from; at < extent.to; at += kLanes) {
            Floats scores = load(row + at) * attention_.scale;
            if (cap != 0) {
                const Floats squashed = tanh(scores / cap);
                scores = squashed * cap;
                if (slopes) store(slopes + at, 1.0f - squashed * squashed);
            }
            store(row + at, scores);
        }
        fill_hidden(row, position_of_query(query), extent, kMasked);
        Floats peaks = kMasked, sums = 0.0f;
        for (Index at = extent.from; at < extent.to; at += kLanes) peaks = max(peaks, load(row + at));
        const float peak = max_of(peaks);
        for (Index at = extent.from; at < extent.to; at += kLanes) {
            const Floats weights = exp(load(row + at) - peak);
            store(row + at, weights);
            sums = sums + weights;
        }
        const float factor = 1 / sum_of(sums);
        for (Index at = extent.from; at < extent.to; at += kLanes) store(row + at, load(row + at) * factor);
    }

    const Heads heads;
    const Index queries;
    Index stride;  // of a matrix of scores

   private:
    Index oldest(Index position) const { return attention_.window ? greatest(0, position + 1 - attention_.window) : 0; }

    Index position_of_query(Index query) const {
        return position_of(attention_.slot_mapping[first_ + query / heads.sharing]);
    }

    void fill_hidden(float* row, Index position, Extent extent, float value) const {
        for (Index at = extent.from; at < oldest(position); ++at) row[at] = value;
        for (Index at = position + 1; at < extent.to; ++at) row[at] = value;
    }

    const Attention& attention_;
    const Index first_, kv_head_;
    Run runs_[1 + kQueryRows];
    Index run_count_ = 0;
};

template <class T>
void attend_with(const Attention& attention, T* keys, T* values, const Cache& cache, Output output) {
    const BlockTable table{cache.block_table};
    const Heads heads(attention);
    const Index rows = attention.queries.count, head_size = cache.slots * heads.padded;
    const Scratch<Index> starts(rows + 1);
    Index tiles = 0;
    for (starts[0] = 0; starts[tiles] < rows; ++tiles)
        starts[tiles + 1] = QueryTile::end_of(attention, starts[tiles], rows);

    in_parallel(heads.kv_heads * tiles, [&](Index task) {
        const Index head = task / tiles;
        for (Index row = starts[task % tiles]; row < starts[task % tiles + 1]; ++row) {
            const Index slot = table.physical(slot_of(attention.slot_mapping[row]));
            store_by_lane(attention.keys[row] + head * heads.width, heads, keys + head * head_size, slot);
            store_by_slot(attention.values[row] + head * heads.width, heads, values + head * head_size, slot);
        }
    });
    in_parallel(heads.kv_heads * tiles, [&](Index task) {
        const Index head = task / tiles;
        const QueryTile tile(attention, starts[task % tiles], starts[task % tiles + 1], head);
        const Scratch<float> vectors(tile.queries * heads.padded), scores(tile.queries * tile.stride);
        tile.gather(attention.queries, vectors);
        tile.score(vectors, keys + head * head_size, scores, table);
        for (Index query = 0; query < tile.queries; ++query) tile.softmax(scores + query * tile.stride, query);
        tile.mix(scores, values + head * head_size, vectors, table);
        tile.scatter(vectors, output);
    });
}

// Adds the tokens' keys and values to the cache, then attends.
void attend(Attention attention, Cache cache, Output output) {
    if (cache.half)
        attend_with(attention, static_cast<Half*>(cache.keys), static_cast<Half*>(cache.values), cache, output);
    else
        attend_with(attention, static_cast<float*>(cache.keys), static_cast<float*>(cache.values), cache, output);
}

}  // namespace
}  // namespace posttrain
