// AVX2 with FMA and F16C, and with VNNI's fused integer products if the build has them.
#pragma once

#include <immintrin.h>

#include "register.h"

namespace posttrain {
namespace {

constexpr int kWidth = 8, kTileRows = 6, kFloatTileRows = 6;
constexpr bool kUnsignedBytes = true;
using FloatRegister = Register<float, kWidth>;
using WordRegister = Register<Word, kWidth>;

POSTTRAIN_INLINE FloatRegister multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
    return _mm256_fmadd_ps(a, b, c);
}
POSTTRAIN_INLINE FloatRegister square_root(FloatRegister x) { return _mm256_sqrt_ps(x); }
POSTTRAIN_INLINE FloatRegister from_halves(const Half* source) { return _mm256_cvtph_ps(read<__m128i>(source)); }
POSTTRAIN_INLINE void to_halves(Half* target, FloatRegister x) {
    write(target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef __AVXVNNI__
constexpr int kByteWeightBits = 8;

POSTTRAIN_INLINE WordRegister dot_pairs(WordRegister sum, WordRegister weights, Word pair) {
    return WordRegister(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(weights), _mm256_set1_epi32(pair)));
}
POSTTRAIN_INLINE WordRegister dot_quads(WordRegister sum, WordRegister weights, Word quad) {
    return WordRegister(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), _mm256_set1_epi32(quad)));
}
POSTTRAIN_INLINE Word start_quads(Word low, Word high) { return low + high; }
POSTTRAIN_INLINE WordRegister finish_quads(WordRegister sum) { return sum; }
#else
constexpr int kByteWeightBits = 4;  // vpmaddubsw saturates on full bytes

// In assembly, as the compiler would regroup a chain of integer additions and spill every product to the stack.
#define POSTTRAIN_MULTIPLY_ADD(multiply, add, sum, weights, values) \
    WordRegister product;                                           \
    asm volatile(multiply " %3, %2, %1\n\t" add " %1, %0, %0"       \
                 : "+x"(sum), "=&x"(product)                        \
                 : "x"(weights), "x"(_mm256_set1_epi32(values)))

POSTTRAIN_INLINE WordRegister dot_pairs(WordRegister sum, WordRegister weights, Word pair) {
    POSTTRAIN_MULTIPLY_ADD("vpmaddwd", "vpaddd", sum, weights, pair);
    return sum;
}

// A whole group of 4-bit products fits in 16 bits (16 x 15 x 127), so widening waits until its end.
POSTTRAIN_INLINE WordRegister dot_quads(WordRegister sum, WordRegister weights, Word quad) {
    POSTTRAIN_MULTIPLY_ADD("vpmaddubsw", "vpaddw", sum, weights, quad);
    return sum;
}
POSTTRAIN_INLINE Word start_quads(Word low, Word high) { return (low & 0xffff) | high << 16; }
POSTTRAIN_INLINE WordRegister finish_quads(WordRegister sum) {
    return WordRegister(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
}
#endif

}  // namespace
}  // namespace posttrain
