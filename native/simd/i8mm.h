// 64-bit Arm with the 8-bit matrix extension, which multiplies two rows by two columns of eight bytes at once.
#pragma once

#include "neon.h"

#define POSTTRAIN_BYTE_MATRICES

namespace posttrain {
namespace {

// Takes two steps' quads of four columns. `first` gets both quads of two columns, and `second` of the others.
POSTTRAIN_INLINE void interleave_steps(Word* first, Word* second) {
    const uint32x4_t a = vld1q_u32(first), b = vld1q_u32(second);
    vst1q_u32(first, vzip1q_u32(a, b)), vst1q_u32(second, vzip2q_u32(a, b));
}

// The sums of two rows by four columns.
struct ByteMatrix {
    int32x4_t left{}, right{};

    // Each row gives two quads, and the columns are as `interleave_steps` left them.
    POSTTRAIN_INLINE void add(const Word* upper, const Word* lower, const Word* first, const Word* second) {
        const int8x16_t rows = int8x16_t(vcombine_u32(vld1_u32(upper), vld1_u32(lower)));
        left = vmmlaq_s32(left, rows, read<int8x16_t>(first));
        right = vmmlaq_s32(right, rows, read<int8x16_t>(second));
    }

    POSTTRAIN_INLINE WordRegister row(bool lower) const {
        return WordRegister(lower ? vcombine_s32(vget_high_s32(left), vget_high_s32(right))
                                  : vcombine_s32(vget_low_s32(left), vget_low_s32(right)));
    }
};

}  // namespace
}  // namespace posttrain
