// The forward product. A row's result is a sum over its groups in order, whatever rows run beside it.
#pragma once

#include "pack.h"
#include "tiles.h"

namespace posttrain {
namespace {

// Rows that pass over the weights together. Their integers stay in the second-level cache meanwhile.
constexpr Index kBlockRows = 64;
constexpr Index kPrefetchBytes = 2048;

struct RowBlock {
    Index first, count, expert;
};

POSTTRAIN_INLINE void prefetch(const void* from, Index offset, Index bytes) {
    for (Index line = 0; line < bytes; line += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + offset + line));
}

// Runs multiply(block, panel, sums) for every block of rows and panel of outputs, and writes the results.
struct Product {
    Packed packed;
    const RowBlock* blocks;
    Index block_count;
    const float* bias;
    Input residual;
    Output output;

    template <class Multiply>
    void run(const Multiply& multiply) const {
        const Index panels = blocks_of(kLanes, packed.outputs);
        in_parallel(block_count * panels, [&](Index task) {
            const RowBlock& block = blocks[task / panels];
            const Index at = task % panels * kLanes;
            alignas(64) float sums[kBlockRows * kLanes];
            for (Index row = 0; row < block.count; ++row) store(sums + row * kLanes, Floats(0.0f));
            multiply(block, block.expert * panels + task % panels, sums);
            for (Index row = 0; row < block.count; ++row) {
                Floats result = load(sums + row * kLanes);
                if (bias) result = result + load(bias, at, output.width);
                if (residual.data) result = result + load(residual[block.first + row], at, output.width);
                store(output[block.first + row], at, output.width, result);
            }
        });
    }
};

// Integer products, on bytes where the processor multiplies them exactly and on 16-bit pairs elsewhere.
// The integers are the same either way, and so is the result.
template <int WeightBits, bool Bytes>
struct IntegerProduct {
    static constexpr Index kSteps = Bytes ? kQuads : kPairs;
    // What is added to each weight to make it unsigned, and taken off again through `Scale::correction`.
    static constexpr Word kOffset = !Bytes ? 0 : WeightBits == 4 ? 8 : kUnsignedBytes ? 128 : 0;

    struct Scale {
        float scale;
        Word correction;
    };

    static POSTTRAIN_INLINE Scale quantize(const float* row, Index at, Index width, float limit, Word* words) {
        if constexpr (!Bytes) return {quantize_pairs<kGroup>(row, at, width, limit, words), 0};
        const auto [low, high, scale] = round_group(row, at, width, limit);
        write(words, to_quads(low, high));
        return {scale, start_quads(-kOffset * sum_of(low), -kOffset * sum_of(high))};
    }

    // A group of a panel, as the dot products read it. This is done once for all the rows of a block.
    static POSTTRAIN_INLINE void expand(const Word* packed, Word* weights) {
#pragma GCC unroll 8
        for (int q = 0; q < WeightBits; ++q) {
            const Words word = load(packed + q * kLanes);
            if constexpr (!Bytes) {
                for (int from = 0; from < 16; from += WeightBits)
                    store(weights + (q + from) * kLanes, field_pairs(word, from, WeightBits));
            } else if constexpr (WeightBits == 8) {
                store(weights + q * kLanes, word ^ kOffset * 0x01010101u);
            } else {
                store(weights + q * kLanes, (word ^ 0x88888888u) & 0x0f0f0f0fu);
                store(weights + (q + 4) * kLanes, (word ^ 0x88888888u) >> 4 & 0x0f0f0f0fu);
            }
        }
    }

    template <int Rows>
    [[gnu::noinline]] static void tile(const Word* inputs, const Scale* scales, const Word* weights,
                                       const float* weight_scales, float* sums) {
        Words dot[Rows];
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) dot[row] = Bytes ? scales[row].correction : 0u;
        Bytes ? multiply_bytes(dot, inputs, weights) : multiply_group<false, kPairs, 1>(dot, inputs, weights);
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
            if constexpr (Bytes) dot[row] = finish_quads(dot[row]);
            add_scaled(sums + row * kLanes, dot[row], scales[row].scale, load(weight_scales));
        }
    }

    static void run(Input input, int activation_bits, const Product& product) {
        // Activations are quantized once, as [block][group][row], which is the order that they are read in.
        const Index groups = blocks_of(kGroup, input.width);
        const float limit = activation_bits == 8 ? 127 : 32767;
        const Scratch<Word> inputs(input.count * groups * kSteps);
        const Scratch<Scale> scales(input.count * groups);
        constexpr Index kSlices = 4;
        in_parallel(product.block_count * kSlices, [&](Index task) {
            const RowBlock block = product.blocks[task / kSlices];
            const Index slice = task % kSlices;
            for (Index row = 0; row < block.count; ++row)
                for (Index group = groups * slice / kSlices; group < groups * (slice + 1) / kSlices; ++group) {
                    const Index at = block.first * groups + group * block.count + row;
                    scales[at] =
                        quantize(input[block.first + row], group * kGroup, input.width, limit, inputs + at * kSteps);
                }
        });
        product.run([&](RowBlock block, Index panel, float* sums) {
            alignas(64) Word weights[kSteps * kLanes];
            alignas(64) float weight_scales[kLanes];
            for (Index group = 0; group < groups; ++group) {
                const PackedGroup source = group_at(product.packed, panel, group);
                prefetch(source.words, kPrefetchBytes, WeightBits * kLanes * sizeof(Word));
                prefetch(source.scales, 256, 1);
                expand(source.words, weights);
                if constexpr (Bytes) arrange_bytes(weights);
                store(weight_scales, load(source.scales));
                const Index at = block.first * groups + group * block.count;
                for_each_tile<kTileRows>(block.count, [&](auto count, Index row) __attribute__((always_inline)) {
                    tile<count.value>(inputs + (at + row) * kSteps, scales + at + row, weights, weight_scales,
                                      sums + row * kLanes);
                });
            }
        });
    }
};

void float_product(Input input, const Product& product) {
    constexpr Index kSteps = 2 * kGroup, kBytes = kSteps * kLanes * sizeof(float);
    product.run([&](RowBlock block, Index panel, float* sums) {
        const Index share = round_up(64, kBytes / blocks_of(kFloatTileRows, block.count));
        for (Index at = 0; at < input.width; at += kSteps) {
            const auto* weights = reinterpret_cast<const float*>(group_at(product.packed, panel, at / kGroup).words);
            for (Index row = 0; row < block.count; row += kFloatTileRows) {
                prefetch(weights, kBytes + row / kFloatTileRows * share, share);
                multiply_floats({input[block.first + row] + at, input.stride, 1},
                                least(kFloatTileRows, block.count - row), least(kSteps, input.width - at), weights,
                                kLanes, sums + row * kLanes, kLanes, true);
            }
        }
    });
}

template <int WeightBits>
void integer_product(Input input, int activation_bits, const Product& product) {
    if constexpr (WeightBits <= kByteWeightBits)
        if (activation_bits == 8) return IntegerProduct<WeightBits, true>::run(input, activation_bits, product);
    IntegerProduct<WeightBits, false>::run(input, activation_bits, product);
}

using IntegerRun = void (*)(Input, int activation_bits, const Product&);

template <IntegerRun EightBits = integer_product<8>, IntegerRun FourBits = integer_product<4>>
void linear(Input input, Packed packed, int activation_bits, const std::int64_t* expert_ends, const float* bias,
            Input residual, Output output) {
    const Scratch<RowBlock> blocks(input.count / kBlockRows + packed.experts);
    Index block_count = 0;
    for (Index expert = 0, row = 0; expert < packed.experts; ++expert)
        for (const Index end = expert_ends ? expert_ends[expert] : input.count; row < end;) {
            const Index count = least(kBlockRows, end - row);
            blocks[block_count++] = {row, count, expert};
            row += count;
        }
    const Product product{packed, blocks, block_count, bias, residual, output};
    if (packed.bits == 32) float_product(input, product);
    if (packed.bits == 8) EightBits(input, activation_bits, product);
    if (packed.bits == 4) FourBits(input, activation_bits, product);
}

}  // namespace
}  // namespace posttrain
