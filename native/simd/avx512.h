// AVX-512 with VNNI.
#pragma once

#ifdef POSTTRAIN_EMULATE_AVX512
#include "../check/emulated_avx512.h"
#else
#include <immintrin.h>
#endif

#include "register.h"

namespace posttrain {
namespace {

constexpr int kWidth = 16, kTileRows = 8, kFloatTileRows = 12;
constexpr int kByteWeightBits = 8;
constexpr bool kUnsignedBytes = true;
using FloatRegister = Register<float, kWidth>;
using WordRegister = Register<Word, kWidth>;

POSTTRAIN_INLINE FloatRegister multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
    return _mm512_fmadd_ps(a, b, c);
}
POSTTRAIN_INLINE FloatRegister square_root(FloatRegister x) { return _mm512_sqrt_ps(x); }
POSTTRAIN_INLINE FloatRegister from_halves(const Half* source) { return _mm512_cvtph_ps(read<__m256i>(source)); }
POSTTRAIN_INLINE void to_halves(Half* target, FloatRegister x) {
    write(target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

POSTTRAIN_INLINE WordRegister dot_pairs(WordRegister sum, WordRegister weights, Word pair) {
    return WordRegister(_mm512_dpwssd_epi32(__m512i(sum), __m512i(weights), _mm512_set1_epi32(pair)));
}
POSTTRAIN_INLINE WordRegister dot_quads(WordRegister sum, WordRegister weights, Word quad) {
    return WordRegister(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), _mm512_set1_epi32(quad)));
}
POSTTRAIN_INLINE Word start_quads(Word low, Word high) { return low + high; }
POSTTRAIN_INLINE WordRegister finish_quads(WordRegister sum) { return sum; }

}  // namespace
}  // namespace posttrain
