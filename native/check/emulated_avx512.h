// The AVX-512 intrinsics that the kernels use, from SIMDe, so that their path can be tested on AVX2.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/sqrt.h>

#include <array>
#include <bit>

#undef _mm512_cvtps_ph
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_dpwssd_epi32 simde_mm512_dpwssd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_set1_epi32 simde_mm512_set1_epi32
#define _mm512_sqrt_ps simde_mm512_sqrt_ps

// SIMDe 0.7 lacks the two fp16 conversions. Each is its AVX2 form, twice.
#define _mm512_cvtph_ps(x) \
    std::bit_cast<__m512>( \
        std::array{_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))})
#define _mm512_cvtps_ph(x, rounding)                                                                     \
    _mm256_set_m128i(_mm256_cvtps_ph(_mm256_loadu_ps(reinterpret_cast<const float*>(&x) + 8), rounding), \
                     _mm256_cvtps_ph(_mm256_loadu_ps(reinterpret_cast<const float*>(&x)), rounding))
