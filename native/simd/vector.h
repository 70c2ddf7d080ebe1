// A vector of 16 lanes, whatever the width of the registers under it. With the lanes, the order of their
// sums and the places of fused multiply-adds fixed here, every processor gives the same bits.
#pragma once

#define POSTTRAIN_QUOTE(text) #text
#define POSTTRAIN_STRING(text) POSTTRAIN_QUOTE(text)
#include POSTTRAIN_STRING(POSTTRAIN_HEADER)

namespace posttrain {
namespace {

constexpr int kParts = kLanes / kWidth;
using IntRegister = Register<std::int32_t, kWidth>;

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index greatest(Index a, Index b) { return a > b ? a : b; }
constexpr Index blocks_of(Index size, Index count) { return (count + size - 1) / size; }
constexpr Index round_up(Index size, Index count) { return blocks_of(size, count) * size; }

// Builds a vector from an expression in `i`, the number of the register.
#define POSTTRAIN_EACH_PART(Result, expression)                                           \
    Result result;                                                                        \
    _Pragma("GCC unroll 4") for (int i = 0; i < kParts; ++i) result.part[i] = expression; \
    return result

#define POSTTRAIN_OPERATOR(op)                                       \
    POSTTRAIN_INLINE friend Vector operator op(Vector a, Vector b) { \
        POSTTRAIN_EACH_PART(Vector, a.part[i] op b.part[i]);         \
    }

template <class T>
struct Vector {
    using Part = Register<T, kWidth>;
    Part part[kParts];

    Vector() = default;
    POSTTRAIN_INLINE Vector(T value) {
        for (int i = 0; i < kParts; ++i) part[i] = value - Part{};
    }

    POSTTRAIN_OPERATOR(+)
    POSTTRAIN_OPERATOR(-)
    POSTTRAIN_OPERATOR(*)
    POSTTRAIN_OPERATOR(/)
    POSTTRAIN_OPERATOR(&)
    POSTTRAIN_OPERATOR(|)
    POSTTRAIN_OPERATOR(^)
    POSTTRAIN_INLINE Vector operator<<(int bits) const { POSTTRAIN_EACH_PART(Vector, part[i] << bits); }
    POSTTRAIN_INLINE Vector operator>>(int bits) const { POSTTRAIN_EACH_PART(Vector, part[i] >> bits); }

    // Both return `b` when either is NaN.
    POSTTRAIN_INLINE friend Vector max(Vector a, Vector b) {
        POSTTRAIN_EACH_PART(Vector, a.part[i] > b.part[i] ? a.part[i] : b.part[i]);
    }
    POSTTRAIN_INLINE friend Vector min(Vector a, Vector b) {
        POSTTRAIN_EACH_PART(Vector, a.part[i] < b.part[i] ? a.part[i] : b.part[i]);
    }
};

using Floats = Vector<float>;
using Words = Vector<Word>;

template <class T>
POSTTRAIN_INLINE Vector<T> load(const T* source) {
    POSTTRAIN_EACH_PART(Vector<T>, (read<Register<T, kWidth>>(source + i * kWidth)));
}
POSTTRAIN_INLINE Floats load(const Half* source) { POSTTRAIN_EACH_PART(Floats, from_halves(source + i * kWidth)); }

template <class T>
POSTTRAIN_INLINE void store(T* target, Vector<T> x) {
    for (int i = 0; i < kParts; ++i) write(target + i * kWidth, x.part[i]);
}
POSTTRAIN_INLINE void store(Half* target, Floats x) {
    const Floats bounded = min(65504.0f, max(-65504.0f, x));
    for (int i = 0; i < kParts; ++i) to_halves(target + i * kWidth, bounded.part[i]);
}

// The 16 values from `at` in a row of `width`, with `padding` past its end.
POSTTRAIN_INLINE Floats load(const float* row, Index at, Index width, float padding = 0) {
    if (__builtin_expect(at + kLanes <= width, 1)) return load(row + at);
    float tail[kLanes];
    for (Index lane = 0; lane < kLanes; ++lane) tail[lane] = at + lane < width ? row[at + lane] : padding;
    return load(tail);
}

POSTTRAIN_INLINE void store(float* row, Index at, Index width, Floats x) {
    if (__builtin_expect(at + kLanes <= width, 1)) return store(row + at, x);
    float tail[kLanes];
    store(tail, x);
    for (Index lane = 0; at + lane < width; ++lane) row[at + lane] = tail[lane];
}

POSTTRAIN_INLINE Floats fma(Floats a, Floats b, Floats c) {
    POSTTRAIN_EACH_PART(Floats, multiply_add(a.part[i], b.part[i], c.part[i]));
}
POSTTRAIN_INLINE Floats sqrt(Floats x) { POSTTRAIN_EACH_PART(Floats, square_root(x.part[i])); }
POSTTRAIN_INLINE Floats zero_where_less(Floats a, Floats b, Floats x) {
    POSTTRAIN_EACH_PART(Floats, a.part[i] < b.part[i] ? FloatRegister{} : x.part[i]);
}

POSTTRAIN_INLINE Words bits_of(Floats x) { POSTTRAIN_EACH_PART(Words, WordRegister(x.part[i])); }
POSTTRAIN_INLINE Floats from_bits(Words x) { POSTTRAIN_EACH_PART(Floats, FloatRegister(x.part[i])); }
POSTTRAIN_INLINE Floats to_floats(Words integers) {
    POSTTRAIN_EACH_PART(Floats, __builtin_convertvector(IntRegister(integers.part[i]), FloatRegister));
}

// The nearest integers, ties to even, for magnitudes under 2^22: adding 1.5 x 2^23 drops the fraction.
POSTTRAIN_INLINE Words nearest(Floats x) { return bits_of(x + 0x1.8p23f) - 0x4b400000u; }

// The signed field of `bits` bits that starts at bit `from` of each 32-bit lane.
POSTTRAIN_INLINE Words field(Words x, int from, int bits) {
    POSTTRAIN_EACH_PART(Words, WordRegister(IntRegister(x.part[i] << (32 - from - bits)) >> (32 - bits)));
}

// The same within each 16-bit half of a lane.
POSTTRAIN_INLINE Words field_pairs(Words x, int from, int bits) {
    using Signed = Register<std::int16_t, 2 * kWidth>;
    using Unsigned = Register<std::uint16_t, 2 * kWidth>;
    POSTTRAIN_EACH_PART(Words, WordRegister(Signed(Unsigned(x.part[i]) << (16 - from - bits)) >> (16 - bits)));
}

POSTTRAIN_INLINE Words dot_pairs(Words sum, Words weights, Word pair) {
    POSTTRAIN_EACH_PART(Words, dot_pairs(sum.part[i], weights.part[i], pair));
}
POSTTRAIN_INLINE Words dot_quads(Words sum, Words weights, Word quad) {
    POSTTRAIN_EACH_PART(Words, dot_quads(sum.part[i], weights.part[i], quad));
}
POSTTRAIN_INLINE Words finish_quads(Words sum) { POSTTRAIN_EACH_PART(Words, finish_quads(sum.part[i])); }

// Combines lane i with lane i + 8, then i + 4, i + 2 and i + 1.
template <class T, class Combine>
POSTTRAIN_INLINE T fold(Vector<T> x, Combine combine) {
    using Four = Register<T, 4>;
    const auto quarter = [&](int i) { return read<Four>(reinterpret_cast<const T*>(x.part) + 4 * i); };
    const Four four = combine(combine(quarter(0), quarter(2)), combine(quarter(1), quarter(3)));
    const Four two = combine(four, Four{four[2], four[3], four[0], four[1]});
    return combine(two, Four{two[1], two[0], two[3], two[2]})[0];
}

template <class T>
POSTTRAIN_INLINE T sum_of(Vector<T> x) {
    return fold(x, [](auto a, auto b) { return a + b; });
}
template <class T>
POSTTRAIN_INLINE T max_of(Vector<T> x) {
    return fold(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Within 2 units in the last place. It is exactly 0 below -64, so that no subnormal number slows what follows.
POSTTRAIN_INLINE Floats exp(Floats x) {
    const Floats bounded = min(80.0f, max(-80.0f, x));
    const Words power = nearest(bounded * 1.44269504f);
    const Floats twos = to_floats(power);
    const Floats rest = fma(twos, 2.12194440e-4f, fma(twos, -0.693359375f, bounded));  // ln 2, in two parts
    Floats series = 1.0f / 5040;
    for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = fma(series, rest, term);
    return zero_where_less(x, -64.0f, series * from_bits((power + 127u) << 23));
}

// For x from 0 to 1, by the series of 2 atanh(x / (2 + x)).
POSTTRAIN_INLINE Floats log1p(Floats x) {
    const Floats ratio = x / (2.0f + x);
    Floats series = 0.0f;
    for (int odd = 15; odd > 0; odd -= 2) series = fma(series, ratio * ratio, 2.0f / odd);
    return series * ratio;
}

POSTTRAIN_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(0.0f - x)); }
POSTTRAIN_INLINE Floats tanh(Floats x) { return fma(2.0f, sigmoid(x + x), -1.0f); }

}  // namespace
}  // namespace posttrain
