// The machine's ceilings, for kernels.py: each kind of multiply-add on registers alone, and reading memory.
#include "../native/simd/vector.h"

using namespace posttrain;

namespace {

constexpr int kChains = kWidth == 16 ? 16 : 10;  // enough to hide latency, and few enough to stay in registers

template <class T>
POSTTRAIN_INLINE T opaque(T value) {
#ifdef __aarch64__
    asm volatile("" : "+w"(value));
#else
    asm volatile("" : "+v"(value));
#endif
    return value;
}

// Returns the operations done: two for each product in a register.
template <class T, class Step>
double repeat(long rounds, int products_a_lane, Step step) {
    T sums[kChains] = {}, weights = opaque(T{});
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
        for (T& sum : sums) sum = step(sum, weights = opaque(weights));
    }
#pragma GCC unroll 16
    for (T& sum : sums) opaque(sum);
    return 2.0 * rounds * kChains * kWidth * products_a_lane;
}

}  // namespace

extern "C" double floats(long rounds) {
    return repeat<FloatRegister>(rounds, 1, [](auto sum, auto x) { return opaque(multiply_add(x, x, sum)); });
}

extern "C" double pairs(long rounds) {
    return repeat<WordRegister>(rounds, 2, [](auto sum, auto x) { return dot_pairs(sum, x, 0x01030507); });
}

extern "C" double quads(long rounds) {
    return repeat<WordRegister>(rounds, 4, [](auto sum, auto x) { return dot_quads(sum, x, 0x01030507); });
}

extern "C" double bytes(const Word* memory, long count) {
    Words seen = 0u;
    for (long at = 0; at < count; at += kLanes) seen = seen | load(memory + at);
    opaque(seen.part[0] | seen.part[kParts - 1] | seen.part[kParts / 2] | seen.part[kParts / 4]);
    return 4.0 * count;
}
