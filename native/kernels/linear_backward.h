// The two backward products of a linear layer, on 16-bit integer units.
//
// Both sides are rounded to 13 bits, with one scale for every 128 terms of a sum. That is the most for
// which 128 products fit in 32 bits, and it leaves the inner loop nothing but integer work.
#pragma once

#include "pack.h"
#include "tiles.h"

namespace posttrain {
namespace {

constexpr Index kSpan = 128, kSpanPairs = kSpan / 2;
constexpr float kGradientLimit = 4095;

// One span of 16 rows of the left side, or of 16 columns of the right.
struct alignas(64) Span {
    Word pairs[kSpanPairs * kLanes];  // [pair][lane]
    float scales[kLanes];
};

// One side of a product, as spans[panel][span].
struct Operand {
    const Index spans;
    const Scratch<Span> data;
    Operand(Index lanes, Index depth) : spans(blocks_of(kSpan, depth)), data(blocks_of(kLanes, lanes) * spans) {}
    Span& at(Index panel, Index span) const { return data[panel * spans + span]; }
};

// Rounds 16 columns of up to 128 rows, from column `at`.
inline void quantize_columns(Input rows, Index at, Span& span) {
    Floats values[kSpan];
    Words peak = 0u;
    const Index padded = round_up(kGroup, rows.count);
    for (Index row = 0; row < padded; ++row) {
        values[row] = row < rows.count ? load(rows[row], at, rows.width) : 0.0f;
        peak = max(peak, magnitude(values[row]));
    }
    const Floats scales = from_bits(peak) / kGradientLimit;
    const Floats factors = zero_where_less(scales, kSmallestScale, 1.0f / scales);
    store(span.scales, scales);
    for (Index group = 0; group < padded; group += kGroup)
        for (Index row = group; row < group + kPairs; ++row)
            store(span.pairs + (row - group / 2) * kLanes,
                  to_pairs(nearest(values[row] * factors), nearest(values[row + kPairs] * factors)));
}

template <class Spans>
void quantize_columns(Input matrix, const Operand& operand, bool is_left) {
    const Index panels = blocks_of(kLanes, matrix.width);
    in_parallel(operand.spans * panels, [&](Index task) {
        const Index span = task / panels, panel = task % panels, first = span * kSpan;
        const Index terms = least(kSpan, matrix.count - first);
        quantize_columns({matrix[first], terms, matrix.width, matrix.stride}, panel * kLanes, operand.at(panel, span));
        Spans::arrange(operand.at(panel, span), terms, is_left);
    });
}

template <class Spans>
void quantize_rows(Input matrix, const Operand& operand) {
    in_parallel(blocks_of(kLanes, matrix.count) * operand.spans, [&](Index task) {
        const Index first = task / operand.spans * kLanes, at = task % operand.spans * kSpan;
        Span& span = operand.data[task];
        if (matrix.count - first < kLanes) span = {};
        for (Index lane = 0; lane < least(kLanes, matrix.count - first); ++lane) {
            Word pairs[kSpanPairs];
            span.scales[lane] = quantize_pairs<kSpan>(matrix[first + lane], at, matrix.width, kGradientLimit, pairs);
            for (Index pair = 0; pair < kSpanPairs; ++pair) span.pairs[pair * kLanes + lane] = pairs[pair];
        }
        Spans::arrange(span, least(kSpan, matrix.width - at), true);
    });
}

template <int Rows>
[[gnu::noinline]] void span_tile(const Span& left, Index first, const Span& right, Index groups, float* sums) {
    Words dot[Rows];
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) dot[row] = 0u;
    for (Index pair = 0; pair < groups * kPairs; pair += kPairs)
        multiply_group<false, 1, kLanes>(dot, left.pairs + pair * kLanes + first, right.pairs + pair * kLanes);
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row)
        add_scaled(sums + (first + row) * kLanes, dot[row], left.scales[first + row], load(right.scales));
}

// Multiplies spans in vector registers. `add` may leave its last product for `finish`, as AMX's does.
struct VectorSpans {
    static void arrange(Span&, Index, bool) {}
    POSTTRAIN_INLINE void add(const Span& left, Index rows, const Span& right, Index terms, float* sums) {
        for_each_tile<kTileRows>(rows, [&](auto count, Index first) {
            span_tile<count.value>(left, first, right, blocks_of(kGroup, terms), sums);
        });
    }
    void finish() {}
};

template <class Spans>
void multiply_spans(const Operand& left, const Operand& right, Index depth, Output output, bool accumulate) {
    // A task's four left spans stay in the first-level cache while its right spans pass by.
    constexpr Index kRows = 4 * kLanes, kColumns = 6 * kLanes;
    const Index row_blocks = blocks_of(kRows, output.count), column_blocks = blocks_of(kColumns, output.width);
    in_parallel(row_blocks * column_blocks, [&](Index task) {
        const Index top = task / column_blocks * kRows, start = task % column_blocks * kColumns;
        const Index rows = least(kRows, output.count - top);
        const Index panels = blocks_of(kLanes, least(kColumns, output.width - start));
        alignas(64) float sums[kColumns / kLanes][kRows * kLanes];
        for (Index row = 0; row < round_up(kLanes, rows); ++row)
            for (Index panel = 0; panel < panels; ++panel)
                store(sums[panel] + row * kLanes,
                      accumulate && row < rows ? load(output[top + row], start + panel * kLanes, output.width) : 0.0f);
        Spans spans;
        for (Index span = 0; span < left.spans; ++span)
            for (Index panel = 0; panel < panels; ++panel)
                for (Index row = 0; row < rows; row += kLanes)
                    spans.add(left.at((top + row) / kLanes, span), least(kLanes, rows - row),
                              right.at(start / kLanes + panel, span), least(kSpan, depth - span * kSpan),
                              sums[panel] + row * kLanes);
        spans.finish();
        for (Index row = 0; row < rows; ++row)
            for (Index panel = 0; panel < panels; ++panel)
                store(output[top + row], start + panel * kLanes, output.width, load(sums[panel] + row * kLanes));
    });
}

// result = output_gradient x weights, through the quantized weights that the forward product used.
template <class Spans = VectorSpans>
void input_gradient(Input output_gradient, Packed packed, Output result) {
    // The outputs are taken a slab at a time, as a whole head in 16 bits would be larger than its packed copy.
    constexpr Index kSlab = 32 * kSpan;
    const Index groups = blocks_of(kGroup, packed.inputs), tokens = output_gradient.count;
    for (Index first = 0; first < packed.outputs; first += kSlab) {
        const Index depth = least(kSlab, packed.outputs - first);
        const Operand left(tokens, depth), right(packed.inputs, depth);
        quantize_rows<Spans>({output_gradient.data + first, tokens, depth, output_gradient.stride}, left);
        in_parallel(right.spans * groups, [&](Index task) {
            const Index span = task / groups, group = task % groups, rows = least(kSpan, depth - span * kSpan);
            float weights[kSpan][kGroup];
            for (Index row = 0; row < rows; row += kLanes)
                unpack_group(group_at(packed, (first + span * kSpan + row) / kLanes, group), packed.bits, weights[row],
                             kGroup);
            for (Index at = 0; at < least(kGroup, packed.inputs - group * kGroup); at += kLanes) {
                Span& target = right.at((group * kGroup + at) / kLanes, span);
                quantize_columns({weights[0], rows, kGroup, kGroup}, at, target);
                Spans::arrange(target, rows, false);
            }
        });
        multiply_spans<Spans>(left, right, depth, result, first > 0);
    }
}

// result += transposed output_gradient x input.
template <class Spans = VectorSpans>
void add_weight_gradient(Input output_gradient, Input input, Output result) {
    const Operand left(output_gradient.width, input.count), right(input.width, input.count);
    quantize_columns<Spans>(output_gradient, left, true);
    quantize_columns<Spans>(input, right, false);
    multiply_spans<Spans>(left, right, input.count, result, true);
}

}  // namespace
}  // namespace posttrain
