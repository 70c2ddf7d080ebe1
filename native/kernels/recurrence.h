// Layers that carry a state from token to token. Each takes its tokens one at a time, in prefill, decoding and
// scoring alike, so a token's result does not depend on how its sequence was cut into runs.
#pragma once

#include "../runtime.h"
#include "../simd/vector.h"

namespace posttrain {
namespace {

// Gives a run's target its starting state, and returns it.
inline float* begin_state(const Run& run, Output states, Index at, Index size) {
    float* state = states[run.target] + at;
    if (run.source < 0) std::memset(state, 0, size * sizeof(float));
    if (run.source >= 0 && run.source != run.target) std::memcpy(state, states[run.source] + at, size * sizeof(float));
    return state;
}

// The convolution's state is the inputs before the run, the oldest first.
template <class Task>
void for_each_strip(const Recurrence& call, const Task& task) {
    constexpr Index kStrip = 64 * kLanes;
    const Index width = call.input.width, strips = blocks_of(kStrip, width);
    in_parallel(call.run_count * strips, [&](Index i) {
        const Run& run = call.runs[i / strips];
        const Index from = i % strips * kStrip, behind = call.weights.count - 1;
        const auto input = [&](Index time, Index at) -> Floats {
            if (time >= 0) return load(call.input[run.first + time], at, width);
            return run.source < 0 ? 0.0f : load(call.states[run.source] + (time + behind) * width, at, width);
        };
        if (run.count) task(run, from, least(from + kStrip, width), input);
    });
}

void convolve(Recurrence call, Output output) {
    const Index width = call.input.width, behind = call.weights.count - 1;
    for_each_strip(call, [&](const Run& run, Index from, Index to, const auto& input) {
        for (Index time = 0; time < run.count; ++time)
            for (Index at = from; at < to; at += kLanes) {
                Floats sum = 0.0f;
                for (Index tap = 0; tap <= behind; ++tap)
                    sum = fma(load(call.weights[tap], at, width), input(time - behind + tap, at), sum);
                store(output[run.first + time], at, width, sum);
            }
        // In this order, no row of the state is overwritten before it is read.
        for (Index row = 0; row < behind; ++row)
            for (Index at = from; at < to; at += kLanes)
                store(call.states[run.target] + row * width, at, width, input(run.count - behind + row, at));
    });
}

void convolve_backward(Recurrence call, RecurrenceGradients gradients) {
    const Index width = call.input.width, behind = call.weights.count - 1;
    for_each_strip(call, [&](const Run& run, Index from, Index to, const auto& input) {
        float *for_state = gradients.states[run.target], *for_weights = gradients.weights[&run - call.runs];
        // In this order, no row of the final state's gradient is overwritten before it is read.
        for (Index time = run.count - 1; time >= -behind; --time)
            for (Index at = from; at < to; at += kLanes) {
                const Index kept_as = time - run.count + behind;
                Floats sum = kept_as >= 0 ? load(for_state + kept_as * width, at, width) : 0.0f;
                const Floats x = input(time, at);
                for (Index tap = greatest(0, kept_as + 1); tap <= least(behind, time + behind); ++tap) {
                    const Floats incoming = load(gradients.output[run.first + time + behind - tap], at, width);
                    float* total = for_weights + tap * width;
                    sum = fma(load(call.weights[tap], at, width), incoming, sum);
                    store(total, at, width, fma(x, incoming, load(total, at, width)));
                }
                store(time >= 0 ? gradients.input[run.first + time] : for_state + (time + behind) * width, at, width,
                      sum);
            }
    });
}

// One head's state, which maps keys to values, or the gradient of that.
struct Memory {
    float* cells;
    Index keys, values;

    // result = transposed cells x key
    void read(const float* key, float* result) const {
        std::memset(result, 0, values * sizeof(float));
        for (Index row = 0; row < keys; ++row)
            for (Index at = 0; at < values; at += kLanes)
                store(result, at, values,
                      fma(load(cells + row * values, at, values), key[row], load(result, at, values)));
    }

    // cells = decay x cells + key x transposed value
    void write(float decay, const float* key, const float* value) const {
        for (Index row = 0; row < keys; ++row)
            for (Index at = 0; at < values; at += kLanes)
                store(cells + row * values, at, values,
                      fma(load(value, at, values), key[row], load(cells + row * values, at, values) * decay));
    }

    // result += factor x cells x value
    void add_keys_of(const float* value, float factor, float* result) const {
        for (Index row = 0; row < keys; ++row) result[row] += factor * dot(cells + row * values, value, values);
    }

    static float dot(const float* left, const float* right, Index width) {
        Floats sum = 0.0f;
        for (Index at = 0; at < width; at += kLanes) sum = fma(load(left, at, width), load(right, at, width), sum);
        return sum_of(sum);
    }
};

// One head's part of a row of the delta rule's input, or of its gradient.
template <class T>
struct HeadRow {
    T *query, *key, *value, *log_decay, *strength;

    HeadRow(T* row, const Recurrence& call, Index head)
        : query(row + head * call.key_width),
          key(query + call.heads * call.key_width),
          value(row + 2 * call.heads * call.key_width + head * call.value_width),
          log_decay(row + call.heads * (2 * call.key_width + call.value_width) + head),
          strength(log_decay + call.heads) {}

    float decay() const { return max_of(exp(Floats(*log_decay))); }

    // Moves what the key reads towards the value. `error` gets the gap, and `change` the share of it that is closed.
    void advance(const Memory& memory, float* error, float* change) const {
        const float kept = decay();
        memory.read(key, error);
        for (Index at = 0; at < memory.values; ++at) {
            error[at] = value[at] - kept * error[at];
            change[at] = *strength * error[at];
        }
        memory.write(kept, key, change);
    }
};

template <class Task>
void for_each_head(const Recurrence& call, const Task& task) {
    in_parallel(call.run_count * call.heads, [&](Index i) {
        if (call.runs[i / call.heads].count) task(call.runs[i / call.heads], i % call.heads);
    });
}

void delta_rule(Recurrence call, Output output) {
    const Index keys = call.key_width, values = call.value_width;
    for_each_head(call, [&](const Run& run, Index head) {
        const Memory memory{begin_state(run, call.states, head * keys * values, keys * values), keys, values};
        const Scratch<float> error(values), change(values);
        for (Index row = run.first; row < run.first + run.count; ++row) {
            const HeadRow token(call.input[row], call, head);
            token.advance(memory, error, change);
            memory.read(token.query, output[row] + head * values);
        }
    });
}

// No state but the latest is ever held. A sweep forward finds what needs only the state, and one backward what needs
// only its gradient. The keys need both, so a third sweep finishes theirs.
void delta_rule_backward(Recurrence call, RecurrenceGradients gradients) {
    const Index keys = call.key_width, values = call.value_width, size = keys * values;
    for_each_head(call, [&](const Run& run, Index head) {
        const Scratch<float> cells(size), error(values), change(values), found(values);
        const Memory memory{cells, keys, values}, for_memory{gradients.states[run.target] + head * size, keys, values};
        const auto sweep = [&](const auto& step) {
            if (run.source < 0) std::memset(cells, 0, size * sizeof(float));
            if (run.source >= 0) std::memcpy(cells, call.states[run.source] + head * size, size * sizeof(float));
            for (Index row = run.first; row < run.first + run.count; ++row)
                step(HeadRow(call.input[row], call, head), HeadRow(gradients.input[row], call, head),
                     gradients.output[row] + head * values);
        };

        // Each token's error waits in the place of its value's gradient.
        sweep([&](const auto& token, const auto& result, const float* incoming) {
            token.advance(memory, result.value, change);
            std::memset(result.query, 0, keys * sizeof(float));
            memory.add_keys_of(incoming, 1, result.query);
        });

        // The gradient of a log-decay is the inner product of the state and its gradient, which is a running sum.
        double inner = Memory::dot(cells, for_memory.cells, size);
        for (Index row = run.first + run.count - 1; row >= run.first; --row) {
            const HeadRow token(call.input[row], call, head);
            const HeadRow result(gradients.input[row], call, head);
            const float kept = token.decay();
            for_memory.write(1, token.query, gradients.output[row] + head * values);
            for_memory.read(token.key, found);
            std::memset(result.key, 0, keys * sizeof(float));
            for_memory.add_keys_of(result.value, *token.strength, result.key);
            *result.strength = Memory::dot(found, result.value, values);
            for (Index at = 0; at < values; ++at) {
                result.value[at] = *token.strength * found[at];
                change[at] = -kept * result.value[at];
            }
            inner +=
                double(Memory::dot(result.query, token.query, keys)) - Memory::dot(result.value, token.value, values);
            *result.log_decay = inner;
            for_memory.write(kept, token.key, change);
        }

        sweep([&](const auto& token, const auto& result, const float*) {
            memory.add_keys_of(result.value, -token.decay(), result.key);
            token.advance(memory, error, change);
        });
    });
}

void recur(Recurrence call, Output output) { call.heads ? delta_rule(call, output) : convolve(call, output); }

void recur_backward(Recurrence call, RecurrenceGradients gradients) {
    call.heads ? delta_rule_backward(call, gradients) : convolve_backward(call, gradients);
}

}  // namespace
}  // namespace posttrain
