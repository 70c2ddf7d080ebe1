// Plain C++ for any little-endian processor, and the definition that the other instruction sets must equal.
#pragma once

#include "register.h"

namespace posttrain {
namespace {

constexpr int kWidth = 4, kTileRows = 2, kFloatTileRows = 2;
constexpr int kByteWeightBits = 8;
constexpr bool kUnsignedBytes = false;
using FloatRegister = Register<float, kWidth>;
using WordRegister = Register<Word, kWidth>;

POSTTRAIN_INLINE FloatRegister multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
    for (int lane = 0; lane < kWidth; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
}

POSTTRAIN_INLINE FloatRegister square_root(FloatRegister x) {
    for (int lane = 0; lane < kWidth; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

// Multiplying by 2^112 moves an exponent from fp16's bias to fp32's, subnormal values included.
POSTTRAIN_INLINE FloatRegister from_halves(const Half* source) {
    const WordRegister bits = __builtin_convertvector(read<Register<Half, kWidth>>(source), WordRegister);
    const WordRegister magnitude = (bits & 0x7fff) << 13;
    const WordRegister finite = WordRegister(FloatRegister(magnitude) * 0x1p112f);
    return FloatRegister((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

POSTTRAIN_INLINE void to_halves(Half* target, FloatRegister x) {
    const WordRegister magnitude = WordRegister(x) & 0x7fffffff;
    // Next to 0.5, floats are spaced as fp16's subnormal values are, so the addition does the rounding.
    const WordRegister subnormal = WordRegister(FloatRegister(magnitude) + 0.5f) - 0x3f000000;
    const WordRegister normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    WordRegister bits = magnitude < 0x38800000 ? subnormal : normal;
    bits = magnitude >= 0x47800000 ? WordRegister{} + 0x7c00 : bits;
    bits = magnitude > 0x7f800000 ? WordRegister{} + 0x7e00 : bits;
    write(target, __builtin_convertvector(bits | (WordRegister(x) >> 16 & 0x8000), Register<Half, kWidth>));
}

template <int Bits>
POSTTRAIN_INLINE WordRegister dot_fields(WordRegister sum, WordRegister weights, Word inputs) {
    for (int shift = 0; shift < 32; shift += Bits) {
        const auto weight = Register<std::int32_t, kWidth>(weights << shift) >> (32 - Bits);
        sum += WordRegister(weight * (std::int32_t(inputs << shift) >> (32 - Bits)));
    }
    return sum;
}

POSTTRAIN_INLINE WordRegister dot_pairs(WordRegister sum, WordRegister weights, Word pair) {
    return dot_fields<16>(sum, weights, pair);
}
POSTTRAIN_INLINE WordRegister dot_quads(WordRegister sum, WordRegister weights, Word quad) {
    return dot_fields<8>(sum, weights, quad);
}
POSTTRAIN_INLINE Word start_quads(Word low, Word high) { return low + high; }
POSTTRAIN_INLINE WordRegister finish_quads(WordRegister sum) { return sum; }

}  // namespace
}  // namespace posttrain
