// The compiler's own vector types. An instruction set's header chooses a width and adds what they lack:
//
//   multiply_add, square_root, from_halves, to_halves    as IEEE defines them, so the same everywhere
//   dot_pairs     adds two 16-bit products to each 32-bit lane
//   dot_quads     adds four 8-bit products to each lane; finish_quads gives the total as 32 bits
//   start_quads   a first value for that sum, from what to add to the products of the low and the high two bytes
//   kTileRows, kFloatTileRows    the rows of a product that fit in registers at once
//   kByteWeightBits              the widest weights that dot_quads takes without saturating
//   kUnsignedBytes               whether dot_quads reads its weights as unsigned
#pragma once

#include <cstring>
#include <initializer_list>

#include "../api.h"

#define POSTTRAIN_INLINE inline __attribute__((always_inline))

namespace posttrain {
namespace {

template <class T, int Count>
struct VectorOf {
    typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <class T, int Count>
using Register = typename VectorOf<T, Count>::Type;

template <class T>
POSTTRAIN_INLINE T read(const void* source) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <class T>
POSTTRAIN_INLINE void write(void* target, T value) {
    std::memcpy(target, &value, sizeof value);
}

}  // namespace
}  // namespace posttrain
