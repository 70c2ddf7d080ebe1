// Intel's AMX: eight registers that each hold a small matrix, and exact byte products between them.
//
// These are in assembly, as GCC's intrinsics take a register's number only as a literal, and do not tell the
// compiler which memory they read.
#pragma once

#include "register.h"

namespace posttrain {
namespace {

// The operand of ldtilecfg.
struct alignas(64) TileShapes {
    std::uint8_t palette = 1, reserved[15] = {};
    std::uint16_t bytes[16];
    std::uint8_t rows[16];
};

}  // namespace
}  // namespace posttrain

#ifdef POSTTRAIN_EMULATE_AVX512
#include "../check/emulated_amx.h"
#else

namespace posttrain {
namespace {

// Holds the registers for one task. Torch shapes them its own way on the same threads.
struct Tiles {
    explicit Tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
    ~Tiles() { asm volatile("tilerelease"); }
};

template <int Tile>
POSTTRAIN_INLINE void load_tile(const Word* source, Index row_words) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(source), "r"(row_words), "i"(Tile) : "memory");
}

// Stores 16 rows of 16 sums, and clears them.
template <int Tile>
POSTTRAIN_INLINE void take_tile(Word* target) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)\n\ttilezero %%tmm%c2" ::"r"(target), "r"(kLanes), "i"(Tile)
                 : "memory");
}

// Sums += Left x Right. Left is [row][quad of bytes], and Right is [quad of bytes][column].
template <int Sums, int Left, int Right>
POSTTRAIN_INLINE void multiply_tiles(bool left_is_signed, bool right_is_signed) {
#define POSTTRAIN_TILE_PRODUCT(name) \
    asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right))
    if (left_is_signed && right_is_signed) POSTTRAIN_TILE_PRODUCT("tdpbssd");
    if (left_is_signed && !right_is_signed) POSTTRAIN_TILE_PRODUCT("tdpbsud");
    if (!left_is_signed && right_is_signed) POSTTRAIN_TILE_PRODUCT("tdpbusd");
    if (!left_is_signed && !right_is_signed) POSTTRAIN_TILE_PRODUCT("tdpbuud");
}

}  // namespace
}  // namespace posttrain

#endif
