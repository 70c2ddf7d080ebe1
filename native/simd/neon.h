// 64-bit Arm with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "register.h"

namespace posttrain {
namespace {

constexpr int kWidth = 4, kTileRows = 4, kFloatTileRows = 5;
constexpr int kByteWeightBits = 8;
constexpr bool kUnsignedBytes = false;
using FloatRegister = Register<float, kWidth>;
using WordRegister = Register<Word, kWidth>;

POSTTRAIN_INLINE FloatRegister multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
    return FloatRegister(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
POSTTRAIN_INLINE FloatRegister square_root(FloatRegister x) { return FloatRegister(vsqrtq_f32(float32x4_t(x))); }
POSTTRAIN_INLINE FloatRegister from_halves(const Half* source) {
    return FloatRegister(vcvt_f32_f16(read<float16x4_t>(source)));
}
POSTTRAIN_INLINE void to_halves(Half* target, FloatRegister x) { write(target, vcvt_f16_f32(float32x4_t(x))); }

// Splitting the weights' pairs is common to all the rows of a tile, so the compiler does it once.
POSTTRAIN_INLINE WordRegister dot_pairs(WordRegister sum, WordRegister weights, Word pair) {
    const int16x4_t inputs = vreinterpret_s16_u32(vdup_n_u32(pair));
    const int32x4_t first = vmlal_lane_s16(int32x4_t(sum), vmovn_s32(int32x4_t(weights)), inputs, 0);
    return WordRegister(vmlal_lane_s16(first, vshrn_n_s32(int32x4_t(weights), 16), inputs, 1));
}
POSTTRAIN_INLINE WordRegister dot_quads(WordRegister sum, WordRegister weights, Word quad) {
    return WordRegister(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(vdupq_n_u32(quad))));
}
POSTTRAIN_INLINE Word start_quads(Word low, Word high) { return low + high; }
POSTTRAIN_INLINE WordRegister finish_quads(WordRegister sum) { return sum; }

}  // namespace
}  // namespace posttrain
