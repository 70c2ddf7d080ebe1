// The activation cache's rows, as 16-bit integers. That is bf16's size with 7 more bits.
#pragma once

#include "quantize.h"

namespace posttrain {
namespace {

void keep(Input values, const std::int64_t* rows, Rows<Word> kept) {
    for_each_row(values.count, values.width, [&](Index row) {
        Word* group = kept[rows[row]];
        for (Index at = 0; at < values.width; at += kKeptGroup, group += kKeptWords)
            write(group + kKeptWords - 1, quantize_pairs<kKeptGroup>(values[row], at, values.width, 32767, group));
    });
}

void recall(Rows<const Word> kept, const std::int64_t* rows, Output values) {
    for_each_row(values.count, values.width, [&](Index row) {
        const Word* group = kept[rows[row]];
        for (Index at = 0; at < values.width; at += kKeptGroup, group += kKeptWords) {
            const float scale = read<float>(group + kKeptWords - 1);
            for (Index i = 0; i < kKeptGroup; i += kGroup) {
                const Words pairs = load(group + i / 2);
                store(values[row], at + i, values.width, to_floats(field(pairs, 0, 16)) * scale);
                store(values[row], at + i + kLanes, values.width, to_floats(field(pairs, 16, 16)) * scale);
            }
        }
    });
}

}  // namespace
}  // namespace posttrain
