// Python's arrays as the structs of api.h. Everything that a kernel takes on trust is checked here.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "api.h"

namespace posttrain {

namespace nb = nanobind;

template <class T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
template <class T>
using List = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using In = Matrix<const float>;
using Out = Matrix<float>;
using Indices = List<const std::int64_t>;
using PackedWords = nb::ndarray<std::int32_t, nb::shape<-1, -1, -1, -1, kLanes>, nb::c_contig, nb::device::cpu>;
using PackedScales = nb::ndarray<std::int16_t, nb::shape<-1, -1, -1, kLanes>, nb::c_contig, nb::device::cpu>;
using SlotMapping = nb::ndarray<const std::int32_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;
using Blocks = List<const std::int32_t>;
using CacheArray = nb::ndarray<nb::shape<2, -1, -1, -1>, nb::c_contig, nb::device::cpu>;

// A converted copy of an output would swallow the result, so no array is ever converted.
constexpr auto array(const char* name) { return nb::arg(name).noconvert(); }
constexpr auto optional(const char* name) { return nb::arg(name).noconvert().none(); }

inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

inline Index blocks(Index size, Index count) { return (count + size - 1) / size; }

template <class T>
Rows<T> rows(const Matrix<T>& matrix) {
    require(matrix.shape(1) <= 1 || matrix.size() == 0 || matrix.stride(1) == 1, "a matrix's rows must be contiguous");
    return {matrix.data(), Index(matrix.shape(0)), Index(matrix.shape(1)), Index(matrix.stride(0))};
}

template <class T>
Rows<T> rows(const Matrix<T>& matrix, Index count, Index width) {
    require(Index(matrix.shape(0)) == count && Index(matrix.shape(1)) == width, "a matrix has the wrong shape");
    return rows(matrix);
}

// Null for None.
template <class T>
T* items(const List<T>& list, Index count) {
    if (!list.is_valid()) return nullptr;
    require(Index(list.size()) == count, "a vector has the wrong length");
    return list.data();
}

template <class T>
T* indices(const List<T>& list, Index count, Index limit) {
    T* values = items(list, count);
    for (Index i = 0; i < count; ++i) require(values[i] >= 0 && values[i] < limit, "an index is out of range");
    return values;
}

inline Packed packed(const PackedWords& words, const PackedScales& scales, Index outputs, Index inputs) {
    const int bits = words.shape(3);
    require(bits == 4 || bits == 8 || bits == 32, "weights have 4, 8 or 32 bits");
    require(Index(words.shape(1)) == blocks(kLanes, outputs) && Index(words.shape(2)) == blocks(kGroup, inputs),
            "the packed weights have another shape");
    require(words.shape(0) > 0 && (bits == 32 || scales.size() * bits == words.size()),
            "the scales do not match the weights");
    return {reinterpret_cast<Word*>(words.data()),
            reinterpret_cast<Half*>(scales.data()),
            bits,
            Index(words.shape(0)),
            outputs,
            inputs};
}

inline Attention attention(Input queries, Input keys, Input values, const SlotMapping& slot_mapping, Index head_width,
                           Index window, float scale, float soft_cap) {
    const Index count = slot_mapping.shape(0), width = keys.width;
    require(queries.count == count && keys.count == count && values.count == count && values.width == width,
            "a matrix has the wrong shape");
    require(head_width > 0 && width > 0 && width % head_width == 0 && queries.width % width == 0 && window >= 0,
            "the heads do not divide evenly");
    const auto* where = reinterpret_cast<const TokenSlots*>(slot_mapping.data());
    for (Index row = 0; row < count; ++row) {
        const TokenSlots token = where[row];
        require((token.prompt_slot | token.prompt_length | token.own_slot | token.own_index) >= 0 &&
                    token.prompt_slot % kLanes == 0 && token.own_slot % kLanes == 0,
                "a sequence must start at a multiple of 16 slots");
    }
    return {queries, keys, values, where, head_width, window, scale, soft_cap};
}

inline Cache cache(const CacheArray& array, const Blocks& block_table, const Attention& attention) {
    const bool half = array.itemsize() == sizeof(Half);
    const Index slots = array.shape(2);
    require(half || array.dtype() == nb::dtype<float>(), "a cache holds fp16 or fp32");
    require(Index(array.shape(1)) == attention.keys.width / attention.head_width && slots % kLanes == 0 &&
                Index(array.shape(3)) == blocks(kLanes, attention.head_width) * kLanes,
            "the cache has another shape");
    const bool paged = block_table.is_valid();
    const std::int32_t* table = paged ? indices(block_table, block_table.size(), slots / kLanes) : nullptr;
    const Index limit = paged ? block_table.size() * kLanes : slots;
    for (Index row = 0; row < attention.keys.count; ++row) {
        const TokenSlots token = attention.slot_mapping[row];
        require(
            Index(token.prompt_slot) + token.prompt_length <= limit && Index(token.own_slot) + token.own_index < limit,
            "a token lies outside the cache");
    }
    return {array.data(), static_cast<char*>(array.data()) + array.nbytes() / 2, slots, half, table};
}

inline Index output_width(const Recurrence& call) {
    return call.heads ? call.heads * call.value_width : call.input.width;
}

inline Recurrence recurrence(const In& input, const In& weights, Index heads, Index key_width, Index value_width,
                             const SlotMapping& runs, const Out& states) {
    const Index count = input.shape(0), held = states.shape(0);
    require(heads ? heads > 0 && key_width > 0 && value_width > 0 : weights.is_valid() && weights.shape(0) > 0,
            "a recurrence needs heads or weights");
    const Index width = heads ? heads * (2 * key_width + value_width + 2) : Index(input.shape(1));
    const Index size = heads ? heads * key_width * value_width : (weights.shape(0) - 1) * width;
    const auto* each = reinterpret_cast<const Run*>(runs.data());
    for (const Run* run = each; run < each + runs.shape(0); ++run)
        require((run->first | run->count | run->target) >= 0 && Index(run->first) + run->count <= count &&
                    run->source < held && run->target < held,
                "a run lies outside the rows or the states");
    return {rows(input, count, width),
            heads ? Input{} : rows(weights, weights.shape(0), width),
            heads,
            key_width,
            value_width,
            each,
            Index(runs.shape(0)),
            rows(states, held, size)};
}

inline void require_whole_families(const Attention& attention) {
    for (Index row = 0; row < attention.keys.count; ++row) {
        const TokenSlots token = attention.slot_mapping[row];
        require(token.prompt_length == 0 || Index(token.prompt_slot) + token.prompt_length <= token.own_slot,
                "a prompt's slots must come before those of its sequences");
    }
}

}  // namespace posttrain
