// The AMX instructions that the kernels use, in plain C++, so that their path can be tested on AVX2.
#pragma once

namespace posttrain {
namespace {

thread_local struct {
    TileShapes shapes;
    Word words[8][kLanes][kLanes];
} tile_state;

struct Tiles {
    explicit Tiles(const TileShapes& shapes) { tile_state = {shapes, {}}; }
    ~Tiles() { tile_state.shapes = {}; }
};

template <int Tile>
void load_tile(const Word* source, Index row_words) {
    for (Index row = 0; row < tile_state.shapes.rows[Tile]; ++row)
        std::memcpy(tile_state.words[Tile][row], source + row * row_words, tile_state.shapes.bytes[Tile]);
}

template <int Tile>
void take_tile(Word* target) {
    std::memcpy(target, tile_state.words[Tile], sizeof tile_state.words[Tile]);
    std::memset(tile_state.words[Tile], 0, sizeof tile_state.words[Tile]);
}

// Sanitizers would make this many times slower, and it touches only the state above.
[[gnu::no_sanitize("address", "undefined")]] inline void multiply_bytes(int sums, int left, int right,
                                                                        bool left_is_signed, bool right_is_signed) {
    auto& words = tile_state.words;
    for (Index row = 0; row < tile_state.shapes.rows[left]; ++row)
        for (Index quad = 0; quad < tile_state.shapes.rows[right]; ++quad)
            for (int shift = 0; shift < 32; shift += 8) {
                const Word byte = words[left][row][quad] >> shift & 255;
                const Word value = left_is_signed ? (byte ^ 128) - 128 : byte, sign = right_is_signed ? 128 : 0;
                for (Index lane = 0; lane < kLanes; ++lane)
                    words[sums][row][lane] += value * (((words[right][quad][lane] >> shift & 255) ^ sign) - sign);
            }
}

template <int Sums, int Left, int Right>
void multiply_tiles(bool left_is_signed, bool right_is_signed) {
    multiply_bytes(Sums, Left, Right, left_is_signed, right_is_signed);
}

}  // namespace
}  // namespace posttrain
