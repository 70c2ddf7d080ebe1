// Rounding groups of floats to integers, in the layouts that the dot products read.
#pragma once

#include "../runtime.h"
#include "../simd/vector.h"

namespace posttrain {
namespace {

constexpr Index kPairs = kGroup / 2, kQuads = kGroup / 4;

// Magnitudes compare as integers. A NaN then wins, and reaches the result through the scale.
POSTTRAIN_INLINE Words magnitude(Floats x) { return bits_of(x) & 0x7fffffffu; }

POSTTRAIN_INLINE float largest(Words magnitudes) {
    const Word bits = max_of(magnitudes);
    return read<float>(&bits);
}

// Below this a scale's inverse could overflow, so the group is rounded to zeros.
constexpr float kSmallestScale = 1e-30f;

POSTTRAIN_INLINE float inverse(float scale) { return __builtin_fabsf(scale) < kSmallestScale ? 0 : 1 / scale; }

// Word j holds values j and j + 16 of a group, so no lane has to move.
POSTTRAIN_INLINE Words to_pairs(Words low, Words high) { return (low & 0xffffu) | high << 16; }

// Word q holds values q, q + 8, q + 16 and q + 24.
POSTTRAIN_INLINE Register<Word, kQuads> to_quads(Words low, Words high) {
    Word spread[kLanes];
    store(spread, to_pairs(low, high) & 0x00ff00ffu);
    return read<Register<Word, kQuads>>(spread) | read<Register<Word, kQuads>>(spread + kQuads) << 8;
}

// A group of values as integers times a scale.
struct RoundedGroup {
    Words low, high;  // the first 16 and the last
    float scale;
};

POSTTRAIN_INLINE RoundedGroup round_group(const float* row, Index at, Index width, float limit) {
    const Floats first = load(row, at, width), second = load(row, at + kLanes, width);
    const float scale = largest(max(magnitude(first), magnitude(second))) / limit, factor = inverse(scale);
    return {nearest(first * factor), nearest(second * factor), scale};
}

// Rounds `Size` values of a row, from `at`, to pairs of integers within `limit`. Returns their scale.
template <Index Size>
POSTTRAIN_INLINE float quantize_pairs(const float* row, Index at, Index width, float limit, Word* pairs) {
    Words peak = 0u;
    for (Index i = 0; i < Size; i += kLanes) peak = max(peak, magnitude(load(row, at + i, width)));
    const float scale = largest(peak) / limit, factor = inverse(scale);
    for (Index i = 0; i < Size; i += kGroup)
        store(pairs + i / 2, to_pairs(nearest(load(row, at + i, width) * factor),
                                      nearest(load(row, at + i + kLanes, width) * factor)));
    return scale;
}

}  // namespace
}  // namespace posttrain
