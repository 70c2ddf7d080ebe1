// Master weights to the packed layout of api.h, and back.
#pragma once

#include "quantize.h"

namespace posttrain {
namespace {

// One group of one panel of one expert.
struct PackedGroup {
    Word* words;
    Half* scales;
};

POSTTRAIN_INLINE PackedGroup group_at(const Packed& packed, Index panel, Index group) {
    const Index at = (panel * blocks_of(kGroup, packed.inputs) + group) * kLanes;
    return {packed.words + at * packed.bits, packed.bits == 32 ? nullptr : packed.scales + at};
}

// The rules of Q8_0 and Q4_0. At 4 bits the largest weight maps to -8, so that all 16 levels are used.
template <int Bits>
POSTTRAIN_INLINE float weight_scale(Floats low, Floats high) {
    const float peak = largest(max(magnitude(low), magnitude(high)));
    if constexpr (Bits == 8) return peak / 127;
    return peak / (max_of(max(low, high)) == peak ? -8 : 8);
}

template <int Bits>
POSTTRAIN_INLINE void store_levels(Words low, Words high, Word* lane) {
    const auto quads = to_quads(low, high);
    for (int q = 0; q < Bits; ++q)
        lane[q * kLanes] = Bits == 8 ? quads[q] : (quads[q] & 0x0f0f0f0f) | (quads[(q + 4) % kQuads] & 0x0f0f0f0f) << 4;
}

template <int Bits>
void pack_group(const float* const* rows, Index count, Index at, Index width, PackedGroup target) {
    float scales[kLanes] = {};
    for (Index lane = 0; lane < count; ++lane)
        scales[lane] = weight_scale<Bits>(load(rows[lane], at, width), load(rows[lane], at + kLanes, width));
    store(target.scales, load(scales));
    store(scales, load(target.scales));  // the integers are chosen for the scale as it is stored
    constexpr float lowest = Bits == 8 ? -127 : -8, highest = Bits == 8 ? 127 : 7;
    for (Index lane = 0; lane < count; ++lane) {
        const float factor = inverse(scales[lane]);
        const auto level = [&](Index from) {
            return nearest(min(highest, max(lowest, load(rows[lane], from, width) * factor)));
        };
        store_levels<Bits>(level(at), level(at + kLanes), target.words + lane);
    }
}

void pack_rounded_group(const float* const* rows, const Rounding* roundings, Index count, Index at, Index width,
                        PackedGroup target) {
    for (Index lane = 0; lane < kLanes; ++lane)
        target.scales[lane] = lane < count ? roundings[lane].scales[at / kGroup] : 0;
    float scales[kLanes], offsets[kGroup];
    store(scales, load(target.scales));
    for (Index lane = 0; lane < count; ++lane) {
        for (Index i = 0; i < kGroup; ++i) offsets[i] = roundings[lane].offsets[at + i] * (1 / kOffsetSteps);
        const float factor = inverse(scales[lane]);
        const auto level = [&](Index i) {
            return nearest(min(7.0f, max(-8.0f, load(rows[lane], at + i, width) * factor + load(offsets + i))));
        };
        store_levels<4>(level(0), level(kLanes), target.words + lane);
    }
}

void copy_group(const float* const* rows, Index count, Index at, Index width, PackedGroup target) {
    for (Index lane = 0; lane < count; ++lane)
        for (Index q = 0; q < kGroup; ++q)
            target.words[q * kLanes + lane] = at + q < width ? read<Word>(rows[lane] + at + q) : 0;
}

void pack(const float* const* rows, const Rounding* roundings, Packed packed) {
    const auto fill = packed.bits == 4 ? pack_group<4> : packed.bits == 8 ? pack_group<8> : copy_group;
    in_parallel(blocks_of(kLanes, packed.outputs), [&](Index panel) {
        const Index count = least(kLanes, packed.outputs - panel * kLanes);
        for (Index at = 0; at < packed.inputs; at += kGroup) {
            const PackedGroup target = group_at(packed, panel, at / kGroup);
            if (count < kLanes) std::memset(target.words, 0, packed.bits * kLanes * sizeof(Word));
            if (roundings)
                pack_rounded_group(rows + panel * kLanes, roundings + panel * kLanes, count, at, packed.inputs, target);
            else
                fill(rows + panel * kLanes, count, at, packed.inputs, target);
        }
    });
}

// A group's weights as floats: values[output][input], with rows `stride` apart.
inline void unpack_group(PackedGroup source, int bits, float* values, Index stride) {
    if (bits == 32) {
        for (Index lane = 0; lane < kLanes; ++lane)
            for (Index q = 0; q < kGroup; ++q)
                values[lane * stride + q] = read<float>(source.words + q * kLanes + lane);
        return;
    }
    float scales[kLanes];
    store(scales, load(source.scales));
    using Quads = Register<Word, kQuads>;
    using Integers = Register<std::int32_t, kQuads>;
    for (Index lane = 0; lane < kLanes; ++lane) {
        const Word* w = source.words + lane;
        // Either way, each value ends up in the top `bits` bits of its byte.
        const Quads quads = bits == 8 ? Quads{w[0], w[16], w[32], w[48], w[64], w[80], w[96], w[112]}
                                      : Quads{w[0] << 4, w[16] << 4, w[32] << 4, w[48] << 4, w[0], w[16], w[32], w[48]};
        for (int byte = 0; byte < 4; ++byte) {
            const Integers levels = Integers(quads << (24 - 8 * byte)) >> (32 - bits);
            write(values + lane * stride + byte * kQuads,
                  __builtin_convertvector(levels, Register<float, kQuads>) * scales[lane]);
        }
    }
}

void unpack(Packed packed, Output weights) {
    in_parallel(blocks_of(kLanes, packed.outputs), [&](Index panel) {
        float values[kLanes][kGroup];
        for (Index at = 0; at < packed.inputs; at += kGroup) {
            unpack_group(group_at(packed, panel, at / kGroup), packed.bits, values[0], kGroup);
            for (Index lane = 0; lane < least(kLanes, packed.outputs - panel * kLanes); ++lane)
                for (Index i = 0; i < kGroup; i += kLanes)
                    store(weights[panel * kLanes + lane], at + i, packed.inputs, load(values[lane] + i));
        }
    });
}

}  // namespace
}  // namespace posttrain
