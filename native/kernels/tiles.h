// The innermost loops of every product: a few rows against 16 columns, held in registers.
#pragma once

#include "quantize.h"

namespace posttrain {
namespace {

template <int N>
struct Count {
    static constexpr int value = N;
};

// Calls tile(Count<rows>, first row) over `count` rows: full tiles, then one with the rest.
template <int Rows, class Tile>
POSTTRAIN_INLINE void for_each_tile(Index count, const Tile& tile, Index first = 0) {
    for (; first + Rows <= count; first += Rows) tile(Count<Rows>{}, first);
    if constexpr (Rows > 1)
        if (first < count) for_each_tile<Rows - 1>(count, tile, first);
}

// The left side of a float product, read in either direction.
struct Strided {
    const float* data;
    Index row_stride, step_stride;
};

// sums[row][0..16) (+)= left[row][step] * right[step][0..16), one fused multiply-add a step, in order.
// The chain of a lane is the same however rows and steps are split between calls.
template <class T>
inline void multiply_floats(Strided left, Index rows, Index steps, const T* right, Index right_stride, float* sums,
                            Index sums_stride, bool accumulate) {
    for_each_tile<kFloatTileRows>(rows, [&](auto count, Index first) {
        constexpr int Rows = count.value;
        Floats sum[Rows];
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) sum[row] = accumulate ? load(sums + (first + row) * sums_stride) : 0.0f;
        const float* values = left.data + first * left.row_stride;
#pragma GCC unroll 2
        for (Index step = 0; step < steps; ++step, values += left.step_stride) {
            const Floats column = load(right + step * right_stride);
#pragma GCC unroll 16
            for (int row = 0; row < Rows; ++row) sum[row] = fma(values[row * left.row_stride], column, sum[row]);
        }
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) store(sums + (first + row) * sums_stride, sum[row]);
    });
}

// The integer products of one group, added to `dot`. They are exact, so their order does not matter.
template <bool Bytes, Index RowStride, Index StepStride, int Rows>
POSTTRAIN_INLINE void multiply_group(Words (&dot)[Rows], const Word* left, const Word* right) {
#pragma GCC unroll 16
    for (Index step = 0; step < (Bytes ? kQuads : kPairs); ++step) {
        const Words column = load(right + step * kLanes);
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
            const Word values = left[row * RowStride + step * StepStride];
            dot[row] = Bytes ? dot_quads(dot[row], column, values) : dot_pairs(dot[row], column, values);
        }
    }
}

#ifdef POSTTRAIN_BYTE_MATRICES
// Lays a group's weights out for `multiply_bytes`.
POSTTRAIN_INLINE void arrange_bytes(Word* weights) {
    for (Index step = 0; step < kQuads; step += 2)
        for (Index at = step * kLanes; at < (step + 1) * kLanes; at += kWidth)
            interleave_steps(weights + at, weights + at + kLanes);
}

// Rows go in twos, and an odd one is paired with itself.
template <int Rows>
POSTTRAIN_INLINE void multiply_bytes(Words (&dot)[Rows], const Word* inputs, const Word* weights) {
#pragma GCC unroll 4
    for (int upper = 0; upper < Rows; upper += 2) {
        const int lower = least(upper + 1, Rows - 1);
#pragma GCC unroll 4
        for (int part = 0; part < kParts; ++part) {
            ByteMatrix sums;
#pragma GCC unroll 4
            for (Index step = 0; step < kQuads; step += 2) {
                const Word* columns = weights + step * kLanes + part * kWidth;
                sums.add(inputs + upper * kQuads + step, inputs + lower * kQuads + step, columns, columns + kLanes);
            }
            for (int row = upper; row <= lower; ++row) dot[row].part[part] += sums.row(row > upper);
        }
    }
}
#else
POSTTRAIN_INLINE void arrange_bytes(Word*) {}

template <int Rows>
POSTTRAIN_INLINE void multiply_bytes(Words (&dot)[Rows], const Word* inputs, const Word* weights) {
    multiply_group<true, kQuads, 1>(dot, inputs, weights);
}
#endif

// The only rounding in an integer product. Every instruction set does it this way, group after group.
POSTTRAIN_INLINE void add_scaled(float* sums, Words dot, float left_scale, Floats right_scales) {
    store(sums, fma(to_floats(dot), right_scales * left_scale, load(sums)));
}

}  // namespace
}  // namespace posttrain
