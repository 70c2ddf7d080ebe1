// What every instruction set provides, and the plain structs that it is given.
#pragma once

#include <cstddef>
#include <cstdint>

namespace posttrain {

using Index = std::ptrdiff_t;
using Half = std::uint16_t;  // the bits of an IEEE fp16
using Word = std::uint32_t;  // two 16-bit, four 8-bit or eight 4-bit integers

constexpr Index kLanes = 16;      // the logical vector, and the outputs in a panel, on every processor
constexpr Index kGroup = 32;      // values that share a scale, as in GGUF's Q8_0 and Q4_0
constexpr Index kKeptGroup = 64;  // the same for kept activations: 32 words of pairs, then the scale
constexpr Index kKeptWords = kKeptGroup / 2 + 1;

// A matrix whose rows are contiguous. A null `data` means that an optional argument is absent.
template <class T>
struct Rows {
    T* data = nullptr;
    Index count = 0, width = 0, stride = 0;
    [[gnu::always_inline]] T* operator[](Index row) const { return data + row * stride; }
    [[gnu::always_inline]] operator Rows<const T>() const { return {data, count, width, stride}; }
};
using Input = Rows<const float>;
using Output = Rows<float>;

// Weights in panels of 16 outputs, one output a lane: words[expert][panel][group][bits][lane].
// At 8 bits, word q of a group holds inputs q, q + 8, q + 16 and q + 24. At 4 bits, words q and q + 4
// of that layout share one word, low nibbles first. At 32 bits, word q is input q as a float.
struct Packed {
    Word* words;
    Half* scales;  // [expert][panel][group][lane]
    int bits;
    Index experts, outputs, inputs;
};

// One output's calibrated 4-bit rounding: a scale for each group, and an offset for each weight of whole groups.
struct Rounding {
    const Half* scales;
    const std::int8_t* offsets;
};
constexpr float kOffsetSteps = 16;  // in one level

// Where one token's keys are: a shared prompt, then its own sequence up to and including itself.
struct TokenSlots {
    std::int32_t prompt_slot, prompt_length, own_slot, own_index;
};

struct Attention {
    Input queries, keys, values;
    const TokenSlots* slot_mapping;
    Index head_width;
    Index window;  // 0: unlimited
    float scale;
    float soft_cap;  // 0: none
};

// keys[head][slot / 16][padded width][slot % 16] and values[head][slot][padded width].
struct Cache {
    void *keys, *values;
    Index slots;
    bool half;
    const std::int32_t* block_table;  // the cache's block for each 16 mapped slots; null if they are the same
};

struct Norm {
    const float *weight, *bias;
    float epsilon;
    bool centred;  // LayerNorm rather than RMSNorm
};

enum class Activation { silu, gelu_tanh, tanh, sigmoid, softplus };

// Rows that continue one sequence, from the state `source`, or from zeros if that is -1, to the state `target`.
struct Run {
    std::int32_t first, count, source, target;
};

// The gated delta rule or, with no heads, a convolution whose `weights` are [tap][channel].
struct Recurrence {
    Input input, weights;
    Index heads, key_width, value_width;
    const Run* runs;
    Index run_count;
    Output states;
};

struct RecurrenceGradients {
    Input output;
    Output states;  // given for the end of each run, and replaced by that for its start
    Output input;
    Output weights;  // one row for each run, which is added to
};

struct AdamW {
    float *weights, *gradients;
    float* moments;  // all the means, then all the variances; or in bf16, a mean and a variance in each float
    bool bf16_moments;
    Index size;
    float gradient_scale, decay, beta1, mean_rate, beta2, variance_rate, step_size, variance_correction, epsilon;
    Word seed;
};

struct Kernels {
    const char* name;
    void (*pack)(const float* const* rows, const Rounding* roundings, Packed);  // `roundings` may be null
    void (*unpack)(Packed, Output);
    // Rows expert_ends[e - 1] to expert_ends[e] go through expert e.
    void (*linear)(Input, Packed, int activation_bits, const std::int64_t* expert_ends, const float* bias,
                   Input residual, Output);
    void (*input_gradient)(Input output_gradient, Packed, Output);
    void (*add_weight_gradient)(Input output_gradient, Input, Output);
    void (*attend)(Attention, Cache, Output);
    void (*attend_backward)(Attention, Input output_gradient, Output queries, Output keys, Output values);
    void (*recur)(Recurrence, Output);
    void (*recur_backward)(Recurrence, RecurrenceGradients);
    void (*rotate)(Input, Input cos, Input sin, bool backward, Output);
    void (*normalize)(Input, Norm, Output);
    void (*normalize_backward)(Input, Norm, Input output_gradient, Output, Output weight_gradient_parts);
    void (*activate)(Activation, Input, bool gated, Output);
    void (*activate_backward)(Activation, Input, bool gated, Input output_gradient, Output);
    void (*softmax)(Input, Output);
    // With `uniforms` the tokens are drawn (a negative one takes the likeliest); without, they are given.
    void (*pick)(Input logits, const float* temperatures, const double* uniforms, std::int64_t* tokens, float* logprobs,
                 float* entropies);
    void (*pick_backward)(Input logits, const float* temperatures, const std::int64_t* tokens,
                          const float* logprob_gradients, Output);
    void (*keep)(Input, const std::int64_t* rows, Rows<Word> store);
    void (*recall)(Rows<const Word> store, const std::int64_t* rows, Output);
    double (*sum_of_squares)(const float*, Index size);
    void (*adamw)(AdamW);
};

// The instruction sets that this build holds and this processor runs, fastest first, ending in null.
const Kernels* const* available_kernels();

}  // namespace posttrain
