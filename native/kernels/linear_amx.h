// The integer products on AMX, forward and backward. It multiplies only bytes, so a 16-bit value is taken as
// 256 times a signed high byte, plus an unsigned low one. The integer sums are those of the other instruction
// sets, and are scaled in the same order, so the results have the same bits.
#pragma once

#include "../simd/amx.h"
#include "linear.h"
#include "linear_backward.h"

namespace posttrain {
namespace {

constexpr Index kTileWords = kLanes * kLanes;

// The forward product, of 16 rows and one group at a time.
template <int WeightBits, bool Bytes>
struct TileProduct {
    // Two groups are under way at once. Each has its sums of low and high bytes, and its weights.
    enum { kLowSums = 0, kHighSums = 2, kWeights = 4, kInputs = 6 };
    static constexpr TileShapes kShapes = {.bytes = {64, 64, 64, 64, 64, 64, 32, 32},
                                           .rows = {16, 16, 16, 16, 8, 8, 16, 16}};
    static constexpr Index kPlanes = Bytes ? 1 : 2;
    // The groups whose weights stay in the first-level cache while a block's rows pass by.
    static constexpr Index kRun = 32;

    struct alignas(64) Inputs {
        Word planes[kPlanes][kLanes * kQuads];  // the low bytes and then any high ones, as [row][quad]
        float scales[kLanes];
    };
    using Dots = Word[kPlanes][kTileWords];

    static void quantize(Input rows, Index at, Inputs& inputs) {
        if (rows.count < kLanes) inputs = {};
        for (Index row = 0; row < rows.count; ++row) {
            const auto [low, high, scale] = round_group(rows[row], at, rows.width, Bytes ? 127 : 32767);
            inputs.scales[row] = scale;
            for (int plane = 0; plane < kPlanes; ++plane)
                write(inputs.planes[plane] + row * kQuads, to_quads(low >> 8 * plane, high >> 8 * plane));
        }
    }

    // 8-bit weights are packed as AMX reads them, and 4-bit ones are widened to that.
    static POSTTRAIN_INLINE void widen(const Word* packed, Word* weights) {
        using Signed = Register<std::int8_t, 4 * kLanes>;
        for (int q = 0; q < kQuads; ++q) {
            const Words unsigned_levels = (load(packed + q % 4 * kLanes) ^ 0x88888888u) >> q / 4 * 4 & 0x0f0f0f0fu;
            write(weights + q * kLanes, read<Signed>(&unsigned_levels) - 8);
        }
    }

    template <int Turn>
    static POSTTRAIN_INLINE void start(const Inputs& inputs, const Word* weights) {
        constexpr int kLow = Bytes ? kInputs + Turn : kInputs;
        load_tile<kWeights + Turn>(weights, kLanes);
        load_tile<kLow>(inputs.planes[0], kQuads);
        multiply_tiles<kLowSums + Turn, kLow, kWeights + Turn>(Bytes, true);
        if constexpr (!Bytes) {
            load_tile<kInputs + 1>(inputs.planes[1], kQuads);
            multiply_tiles<kHighSums + Turn, kInputs + 1, kWeights + Turn>(true, true);
        }
    }

    template <int Turn>
    static POSTTRAIN_INLINE void take(Dots& dots) {
        take_tile<kLowSums + Turn>(dots[0]);
        if constexpr (!Bytes) take_tile<kHighSums + Turn>(dots[1]);
    }

    // While a group is multiplied, the last but one is scaled, and then the last is stored.
    [[gnu::noinline]] static void multiply(const Inputs* inputs, const Word* weights, const Half* scales, Index groups,
                                           float* sums, const Word* upcoming, Index upcoming_bytes) {
        alignas(64) Dots dots;
        Floats totals[kLanes];
#pragma GCC unroll 16
        for (int row = 0; row < kLanes; ++row) totals[row] = load(sums + row * kLanes);
        const auto advance = [&](auto turn, Index group) __attribute__((always_inline)) {
            prefetch(upcoming, group * upcoming_bytes, upcoming_bytes);
            if (group < groups) start<turn.value>(inputs[group], weights + group * kQuads * kLanes);
            if (group >= 2 && group < groups + 2) {
                const Floats weight_scales = load(scales + (group - 2) * kLanes);
#pragma GCC unroll 16
                for (int row = 0; row < kLanes; ++row) {
                    Words dot = load(dots[0] + row * kLanes);
                    if constexpr (!Bytes) dot = dot + (load(dots[1] + row * kLanes) << 8);
                    totals[row] = fma(to_floats(dot), weight_scales * inputs[group - 2].scales[row], totals[row]);
                }
            }
            if (group >= 1 && group < groups + 1) take<1 - turn.value>(dots);
        };
        for (Index group = 0; group < groups + 2; group += 2) {
            advance(Count<0>{}, group);
            advance(Count<1>{}, group + 1);
        }
#pragma GCC unroll 16
        for (int row = 0; row < kLanes; ++row) store(sums + row * kLanes, totals[row]);
    }

    static void run(Input input, const Product& product) {
        constexpr Index kStrips = kBlockRows / kLanes;
        const Index groups = blocks_of(kGroup, input.width);
        const Scratch<Inputs> inputs(product.block_count * kStrips * groups);  // [block][strip of 16 rows][group]
        in_parallel(product.block_count * kStrips, [&](Index strip) {
            const RowBlock block = product.blocks[strip / kStrips];
            const Index top = strip % kStrips * kLanes;
            for (Index group = 0; group < groups && top < block.count; ++group)
                quantize({input[block.first + top], least(kLanes, block.count - top), input.width, input.stride},
                         group * kGroup, inputs[strip * groups + group]);
        });
        product.run([&](const RowBlock& block, Index panel, float* sums) {
            const Tiles tiles(kShapes);
            const Index strips = blocks_of(kLanes, block.count), first_strip = (&block - product.blocks) * kStrips;
            std::memset(sums + block.count * kLanes, 0, (strips * kLanes - block.count) * kLanes * sizeof(float));
            alignas(64) Word widened[kRun * kQuads * kLanes];
            for (Index first = 0; first < groups; first += kRun) {
                const Index count = least(kRun, groups - first);
                const PackedGroup source = group_at(product.packed, panel, first);
                for (Index group = 0; WeightBits == 4 && group < count; ++group)
                    widen(source.words + group * 4 * kLanes, widened + group * kQuads * kLanes);
                // Each strip fetches its share of the next run's weights.
                const Index share = blocks_of(strips, WeightBits) * kLanes;
                prefetch(source.scales, count * kLanes * sizeof(Half), count * kLanes * sizeof(Half));
                for (Index strip = 0; strip < strips; ++strip)
                    multiply(inputs + (first_strip + strip) * groups + first, WeightBits == 4 ? widened : source.words,
                             source.scales, count, sums + strip * kTileWords,
                             source.words + count * (WeightBits * kLanes + strip * share), share * sizeof(Word));
            }
        });
    }
};

// With fewer rows than this to a block, most of a tile would be padding.
constexpr Index kFewestTileRows = 10;

template <int WeightBits>
void tile_product(Input input, int activation_bits, const Product& product) {
    if (input.count < kFewestTileRows * product.block_count)
        return integer_product<WeightBits>(input, activation_bits, product);
    activation_bits == 8 ? TileProduct<WeightBits, true>::run(input, product)
                         : TileProduct<WeightBits, false>::run(input, product);
}

inline void transpose(Word* tile) {
    WordRegister rows[kLanes], next[kLanes];
    std::memcpy(rows, tile, sizeof rows);
    // Interleaving each row with the one eight on rotates an element's 8-bit address by one bit.
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) {
            const WordRegister a = rows[row], b = rows[row + 8];
            next[2 * row] = WordRegister{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3],
                                         a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
            next[2 * row + 1] = WordRegister{a[8],  b[8],  a[9],  b[9],  a[10], b[10], a[11], b[11],
                                             a[12], b[12], a[13], b[13], a[14], b[14], a[15], b[15]};
        }
        std::memcpy(rows, next, sizeof rows);
    }
    std::memcpy(tile, rows, sizeof rows);
}

// The backward products, of one span of each side at a time.
struct TileSpans {
    enum { kLowSums, kMixedSums, kHighSums, kLeftLow, kLeftHigh, kRightLow, kRightHigh };
    static constexpr TileShapes kShapes = {.bytes = {64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16}};

    // Turns each half of a span's pairs into a tile of low bytes and a tile of high bytes.
    static void arrange(Span& span, Index terms, bool is_left) {
        const Index filled = round_up(kGroup, terms) / 2 * kLanes;
        for (Index half = 0; half < filled; half += 2 * kTileWords) {
            Word *low = span.pairs + half, *high = low + kTileWords;
            for (Index at = 0; at < kTileWords; at += kLanes) {
                const Words first = load(low + at), second = half + kTileWords < filled ? load(high + at) : 0u;
                store(low + at, (first & 0x00ff00ffu) | (second & 0x00ff00ffu) << 8);
                store(high + at, (first >> 8 & 0x00ff00ffu) | (second & 0xff00ff00u));
            }
            if (is_left) transpose(low), transpose(high);
        }
    }

    const Tiles tiles{kShapes};
    // A product is scaled while the next one is multiplied.
    alignas(64) Word dots[3][kTileWords];
    const float *left_scales, *right_scales;
    float* pending = nullptr;

    POSTTRAIN_INLINE void add(const Span& left, Index, const Span& right, Index terms, float* sums) {
        for (Index half = 0; half < terms * kLanes / 2; half += 2 * kTileWords) {
            load_tile<kLeftLow>(left.pairs + half, kLanes);
            load_tile<kRightLow>(right.pairs + half, kLanes);
            multiply_tiles<kLowSums, kLeftLow, kRightLow>(false, false);
            load_tile<kRightHigh>(right.pairs + half + kTileWords, kLanes);
            multiply_tiles<kMixedSums, kLeftLow, kRightHigh>(false, true);
            load_tile<kLeftHigh>(left.pairs + half + kTileWords, kLanes);
            multiply_tiles<kMixedSums, kLeftHigh, kRightLow>(true, false);
            multiply_tiles<kHighSums, kLeftHigh, kRightHigh>(true, true);
        }
        finish();
        take_tile<kLowSums>(dots[0]), take_tile<kMixedSums>(dots[1]), take_tile<kHighSums>(dots[2]);
        left_scales = left.scales, right_scales = right.scales, pending = sums;
    }

    POSTTRAIN_INLINE void finish() {
        if (!pending) return;
        const Floats scales = load(right_scales);
#pragma GCC unroll 16
        for (Index at = 0; at < kTileWords; at += kLanes) {
            const Words dot = load(dots[0] + at) + (load(dots[1] + at) << 8) + (load(dots[2] + at) << 16);
            add_scaled(pending + at, dot, left_scales[at / kLanes], scales);
        }
    }
};

}  // namespace
}  // namespace posttrain
