// Clipping, the AdamW step and clearing the gradient, in one pass over memory.
#pragma once

#include "../runtime.h"
#include "../simd/vector.h"

namespace posttrain {
namespace {

constexpr Index kStretch = 16384;  // values in a task

double sum_of_squares(const float* values, Index size) {
    const Index tasks = blocks_of(kStretch, size);
    const Scratch<float> parts(tasks);
    in_parallel(tasks, [&](Index task) {
        Floats sums = 0.0f;
        for (Index at = task * kStretch; at < least(size, (task + 1) * kStretch); at += kLanes) {
            const Floats x = load(values, at, size);
            sums = fma(x, x, sums);
        }
        parts[task] = sum_of(sums);
    });
    double total = 0;
    for (Index task = 0; task < tasks; ++task) total += parts[task];
    return total;
}

// Random bits that depend only on the step's seed and a value's index, so a resumed run repeats them.
POSTTRAIN_INLINE Words noise(Word seed, Index at) {
    static constexpr Word lanes[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Words x = ((load(lanes) + Word(at)) ^ seed) * 0x9e3779b1u;
    x = (x ^ x >> 15) * 0x85ebca6bu;
    return x ^ x >> 13;
}

// In bf16, both moments of a weight share a word, and are rounded up or down at random in proportion.
// Rounding to nearest would lose every change under 1 part in 512, and the variance would never decay.
template <bool Bf16>
void adamw_stretch(const AdamW step, Index from, Index to) {
    float *means = step.moments, *variances = step.moments + (Bf16 ? 0 : step.size);
    for (Index at = from; at < to; at += kLanes) {
        const Floats gradient = load(step.gradients, at, to) * step.gradient_scale;
        Floats mean = load(means, at, to), variance = load(variances, at, to);
        if constexpr (Bf16) {
            mean = from_bits(bits_of(mean) << 16);
            variance = from_bits(bits_of(variance) & 0xffff0000u);
        }
        mean = fma(step.beta1, mean, gradient * step.mean_rate);
        variance = fma(step.beta2, variance, gradient * gradient * step.variance_rate);
        const Floats change = mean / fma(sqrt(variance), step.variance_correction, step.epsilon);
        store(step.weights, at, to, fma(change, -step.step_size, load(step.weights, at, to) * step.decay));
        store(step.gradients, at, to, 0.0f);
        if constexpr (Bf16) {
            const Words random = noise(step.seed, at);
            const Words low = (bits_of(mean) + (random & 0xffffu)) >> 16, high = bits_of(variance) + (random >> 16);
            store(means, at, to, from_bits(low | (high & 0xffff0000u)));
        } else {
            store(means, at, to, mean);
            store(variances, at, to, variance);
        }
    }
}

void adamw(AdamW step) {
    const auto update = step.bf16_moments ? adamw_stretch<true> : adamw_stretch<false>;
    in_parallel(blocks_of(kStretch, step.size),
                [&](Index task) { update(step, task * kStretch, least(step.size, (task + 1) * kStretch)); });
}

}  // namespace
}  // namespace posttrain
