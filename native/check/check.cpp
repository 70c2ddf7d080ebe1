// Runs every kernel on ragged shapes, and prints a digest of the results for each instruction set.
// It needs no Python, so it can be built for another processor and run in an emulator.
#include <bit>
#include <cstdio>
#include <random>
#include <vector>

#include "../api.h"

namespace posttrain {
namespace {

struct Matrix {
    Index count, width;
    std::vector<float> values = std::vector<float>(count * width);
    float* data() { return values.data(); }
    operator Input() const { return {values.data(), count, width, width}; }
    operator Output() { return {values.data(), count, width, width}; }
};

class Trial {
   public:
    explicit Trial(const Kernels& kernels) : kernels_(kernels) {}

    std::uint64_t run() {
        for (const Index rows : {1, 7, 70, 133})
            for (const Index width : {6, 32, 150}) {
                for (const int bits : {4, 8, 32}) linear(rows, 37, width, bits);
                for (const bool half : {false, true}) attention(rows, width / 3, half);
                recurrence(rows, width, 0), recurrence(rows, width / 6, 2);
                rowwise(rows, width);
                vocabulary(rows, 3 * width);
                training(rows, width);
            }
        return digest_;
    }

   private:
    void linear(Index rows, Index outputs, Index inputs, int bits) {
        const Index groups = (outputs + kLanes - 1) / kLanes * ((inputs + kGroup - 1) / kGroup);
        std::vector<Word> words(groups * bits * kLanes);
        std::vector<Half> scales(groups * kLanes);
        const Packed packed{words.data(), scales.data(), bits, 1, outputs, inputs};
        Matrix weights = random(outputs, inputs), input = random(rows, inputs), bias = random(1, outputs);
        std::vector<const float*> pointers;
        for (Index row = 0; row < outputs; ++row) pointers.push_back(weights.data() + row * inputs);
        if (bits == 4) {
            const Index groups = (inputs + kGroup - 1) / kGroup;
            const std::vector<Half> given(groups, 0x3000);  // an eighth
            const std::vector<std::int8_t> offsets(groups * kGroup, -21);
            kernels_.pack(pointers.data(), std::vector<Rounding>(outputs, {given.data(), offsets.data()}).data(),
                          packed);
            Matrix rounded{outputs, inputs};
            kernels_.unpack(packed, rounded);
            absorb(rounded);
        }
        kernels_.pack(pointers.data(), nullptr, packed);
        kernels_.unpack(packed, weights);
        Matrix gradient = random(rows, outputs), output{rows, outputs};
        for (const int activation_bits : {8, 16}) {
            kernels_.linear(input, packed, activation_bits, nullptr, bias.data(), gradient, output);
            absorb(output);
        }
        kernels_.add_weight_gradient(gradient, input, weights);
        kernels_.input_gradient(gradient, packed, input);
        absorb(weights, input);
    }

    void attention(Index rows, Index head, bool half) {
        constexpr std::int32_t kOwnSlot = 48, kSlots = 192;
        const std::int32_t prompt = rows / 3;
        std::vector<TokenSlots> slot_mapping;
        for (std::int32_t row = 0; row < rows; ++row)
            slot_mapping.push_back(row < prompt ? TokenSlots{0, 0, 0, row}
                                                : TokenSlots{0, prompt, kOwnSlot, row - prompt});
        Matrix queries = random(rows, 6 * head), keys = random(rows, 2 * head), values = random(rows, 2 * head);
        const Attention call{queries, keys, values, slot_mapping.data(), head, half ? 0 : 9, 0.2f, half ? 0.0f : 3.0f};
        Matrix key_cache{2 * kSlots, head + kLanes}, value_cache = key_cache, output = queries;
        constexpr std::int32_t kBlockTable[kSlots / kLanes] = {7, 8, 2, 11, 0, 1, 5, 4, 9, 10, 3, 6};
        kernels_.attend(call, {key_cache.data(), value_cache.data(), kSlots, half, kBlockTable}, output);
        absorb(output);
        kernels_.attend(call, {key_cache.data(), value_cache.data(), kSlots, half, nullptr}, output);
        Matrix for_queries = queries, for_keys = keys, for_values = values;
        kernels_.attend_backward(call, output, for_queries, for_keys, for_values);
        absorb(output, for_queries, for_keys, for_values);
    }

    void recurrence(Index rows, Index width, Index heads) {
        Matrix input = random(rows, heads ? heads * (3 * width + 2) : width), weights = random(4, width);
        for (float& value : input.values) value /= 16;  // or the state would grow without bound
        Matrix states = random(2, heads ? heads * width * width : 3 * width), for_states = states, for_input = input;
        Matrix output{rows, heads ? heads * width : width}, for_weights{1, 4 * width};
        const Run run{0, std::int32_t(rows), 0, 1};
        const Recurrence call{input, weights, heads, width, width, &run, 1, states};
        kernels_.recur(call, output);
        kernels_.recur_backward(call, {output, for_states, for_input, for_weights});
        absorb(output, states, for_states, for_input, for_weights);
    }

    void rowwise(Index rows, Index width) {
        Matrix input = random(rows, width), gradient = random(rows, width), weight = random(2, width);
        Matrix output = input, result = input, parts{3, width}, gated{rows, width / 2};
        for (const bool centred : {false, true}) {
            const Norm norm{weight.data(), weight.data() + width, 1e-5f, centred};
            kernels_.normalize(input, norm, output);
            kernels_.normalize_backward(input, norm, gradient, result, parts);
            absorb(output, result, parts);
        }
        for (const Activation kind :
             {Activation::silu, Activation::gelu_tanh, Activation::tanh, Activation::sigmoid, Activation::softplus}) {
            kernels_.activate(kind, input, true, gated);
            kernels_.activate_backward(kind, input, true, gated, result);
            absorb(gated, result);
        }
        kernels_.rotate(input, gradient, result, false, output);
        absorb(output);
    }

    void vocabulary(Index rows, Index size) {
        Matrix logits = random(rows, size), output = logits, logprobs{1, rows}, entropies{1, rows};
        const std::vector<float> temperatures(rows, 0.7f);
        std::vector<std::int64_t> tokens(rows);
        std::vector<double> uniforms;
        for (Index row = 0; row < rows; ++row) uniforms.push_back((row - 1.0) / rows);
        kernels_.pick(logits, temperatures.data(), uniforms.data(), tokens.data(), logprobs.data(), entropies.data());
        kernels_.pick_backward(logits, temperatures.data(), tokens.data(), entropies.data(), output);
        absorb(logprobs, output);
        kernels_.softmax(logits, output);
        absorb(output);
    }

    void training(Index rows, Index width) {
        Matrix weights = random(rows, width);
        const Index words = (width + kKeptGroup - 1) / kKeptGroup * kKeptWords, size = rows * width;
        std::vector<Word> kept(rows * words);
        std::vector<std::int64_t> order;
        for (Index row = rows; row--;) order.push_back(row);
        kernels_.keep(weights, order.data(), {kept.data(), rows, words, words});
        kernels_.recall({kept.data(), rows, words, words}, order.data(), weights);
        for (const bool bf16 : {false, true}) {
            Matrix gradient = random(rows, width), moments{bf16 ? 1 : 2, size};
            const float scale = 1 / kernels_.sum_of_squares(gradient.data(), size);
            kernels_.adamw({weights.data(), gradient.data(), moments.data(), bf16, size, scale, 0.99f, 0.9f, 0.1f,
                            0.99f, 0.01f, 0.1f, 2.0f, 1e-8f, 7});
            absorb(weights, moments);
        }
    }

    Matrix random(Index count, Index width) {
        Matrix matrix{count, width};
        for (float& value : matrix.values) value = std::int32_t(generator_()) * 0x1p-29f;
        return matrix;
    }

    // FNV-1a, a word at a time.
    void absorb(const auto&... matrices) {
        for (const Matrix* matrix : {&matrices...})
            for (const float value : matrix->values) digest_ = (digest_ ^ std::bit_cast<Word>(value)) * 0x100000001b3;
    }

    const Kernels& kernels_;
    std::mt19937 generator_;
    std::uint64_t digest_ = 0xcbf29ce484222325;
};

}  // namespace
}  // namespace posttrain

int main() {
    for (auto table = posttrain::available_kernels(); *table; ++table)
        std::printf("%s %016llx\n", (*table)->name, static_cast<unsigned long long>(posttrain::Trial(**table).run()));
}
