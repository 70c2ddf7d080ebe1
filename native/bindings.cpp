// The Python module. It takes NumPy views of tensors and links no torch, so one build serves every release.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "arguments.h"
#include "layer_binding.h"
#include "runtime.h"

namespace posttrain {
namespace {

using Self = const Kernels&;

void bind_linear(nb::class_<Kernels>& kernels) {
    kernels.def(
        "pack",
        [](Self self, const std::vector<In>& parts, const std::vector<Matrix<const std::int16_t>>& given_scales,
           const std::vector<Matrix<const std::int8_t>>& offsets, PackedWords words, PackedScales scales) {
            std::vector<const float*> pointers;
            for (const In& part : parts) {
                const Input matrix = rows(part, part.shape(0), parts[0].shape(1));
                for (Index row = 0; row < matrix.count; ++row) pointers.push_back(matrix[row]);
            }
            require(!pointers.empty(), "there are no weights to pack");
            const Packed target = packed(words, scales, pointers.size(), parts[0].shape(1));
            require(given_scales.size() == offsets.size() &&
                        (offsets.empty() || (offsets.size() == parts.size() && target.bits == 4)),
                    "a rounding is for every part, at 4 bits");
            std::vector<Rounding> roundings;
            for (std::size_t part = 0; part < offsets.size(); ++part) {
                const Index count = parts[part].shape(0), groups = blocks(kGroup, target.inputs);
                const auto own_scales = rows(given_scales[part], count, groups);
                const auto own_offsets = rows(offsets[part], count, groups * kGroup);
                for (Index row = 0; row < count; ++row)
                    roundings.push_back({reinterpret_cast<const Half*>(own_scales[row]), own_offsets[row]});
            }
            self.pack(pointers.data(), roundings.empty() ? nullptr : roundings.data(), target);
        },
        array("parts"), array("given_scales"), array("offsets"), array("words"), array("scales"));
    kernels.def(
        "unpack",
        [](Self self, PackedWords words, PackedScales scales, Out out) {
            self.unpack(packed(words, scales, out.shape(0), out.shape(1)), rows(out));
        },
        array("words"), array("scales"), array("out"));
    kernels.def(
        "linear",
        [](Self self, In input, PackedWords words, PackedScales scales, int activation_bits, Indices expert_ends,
           List<const float> bias, In residual, Out out) {
            const Index count = input.shape(0), outputs = out.shape(1);
            const Packed weights = packed(words, scales, outputs, input.shape(1));
            const std::int64_t* ends = items(expert_ends, weights.experts);
            require(ends ? ends[weights.experts - 1] == count : weights.experts == 1, "every row needs an expert");
            for (Index expert = 0; ends && expert < weights.experts; ++expert)
                require(ends[expert] >= (expert ? ends[expert - 1] : 0), "rows must be sorted by expert");
            self.linear(rows(input), weights, activation_bits, ends, items(bias, outputs),
                        residual.is_valid() ? rows(residual, count, outputs) : Input{}, rows(out, count, outputs));
        },
        array("input"), array("words"), array("scales"), nb::arg("activation_bits"), optional("expert_ends"),
        optional("bias"), optional("residual"), array("out"));
    kernels.def(
        "input_gradient",
        [](Self self, In gradient, PackedWords words, PackedScales scales, Out out) {
            self.input_gradient(rows(gradient), packed(words, scales, gradient.shape(1), out.shape(1)),
                                rows(out, gradient.shape(0), out.shape(1)));
        },
        array("gradient"), array("words"), array("scales"), array("out"));
    kernels.def(
        "add_weight_gradient",
        [](Self self, In gradient, In input, Out out) {
            self.add_weight_gradient(rows(gradient), rows(input, gradient.shape(0), input.shape(1)),
                                     rows(out, gradient.shape(1), input.shape(1)));
        },
        array("gradient"), array("input"), array("out"));
}

void bind_attention(nb::class_<Kernels>& kernels) {
    kernels.def(
        "attend",
        [](Self self, In queries, In keys, In values, SlotMapping slot_mapping, Index head_width, Index window,
           float scale, float soft_cap, CacheArray memory, Blocks block_table, Out out) {
            const Attention call =
                attention(rows(queries), rows(keys), rows(values), slot_mapping, head_width, window, scale, soft_cap);
            self.attend(call, cache(memory, block_table, call), rows(out, call.queries.count, call.queries.width));
        },
        array("queries"), array("keys"), array("values"), array("places"), nb::arg("head_width"), nb::arg("window"),
        nb::arg("scale"), nb::arg("soft_cap"), array("cache"), optional("block_table"), array("out"));
    kernels.def(
        "attend_backward",
        [](Self self, In queries, In keys, In values, SlotMapping slot_mapping, Index head_width, Index window,
           float scale, float soft_cap, In gradient, Out query_out, Out key_out, Out value_out) {
            const Attention call =
                attention(rows(queries), rows(keys), rows(values), slot_mapping, head_width, window, scale, soft_cap);
            const Index count = call.keys.count, wide = call.queries.width, narrow = call.keys.width;
            require_whole_families(call);
            self.attend_backward(call, rows(gradient, count, wide), rows(query_out, count, wide),
                                 rows(key_out, count, narrow), rows(value_out, count, narrow));
        },
        array("queries"), array("keys"), array("values"), array("places"), nb::arg("head_width"), nb::arg("window"),
        nb::arg("scale"), nb::arg("soft_cap"), array("gradient"), array("query_out"), array("key_out"),
        array("value_out"));
    kernels.def(
        "rotate",
        [](Self self, In input, In cos, In sin, bool backward, Out out) {
            const Index count = input.shape(0), head = cos.shape(1);
            require(head > 0 && head % 2 == 0 && input.shape(1) % head == 0, "the heads do not divide evenly");
            self.rotate(rows(input), rows(cos, count, head), rows(sin, count, head), backward,
                        rows(out, count, input.shape(1)));
        },
        array("input"), array("cos"), array("sin"), nb::arg("backward"), array("out"));
}

void bind_recurrence(nb::class_<Kernels>& kernels) {
    kernels.def(
        "recur",
        [](Self self, In input, In weights, Index heads, Index key_width, Index value_width, SlotMapping runs,
           Out states, Out out) {
            const Recurrence call = recurrence(input, weights, heads, key_width, value_width, runs, states);
            self.recur(call, rows(out, call.input.count, output_width(call)));
        },
        array("input"), optional("weights"), nb::arg("heads"), nb::arg("key_width"), nb::arg("value_width"),
        array("runs"), array("states"), array("out"));
    kernels.def(
        "recur_backward",
        [](Self self, In input, In weights, Index heads, Index key_width, Index value_width, SlotMapping runs,
           Out states, In gradient, Out for_states, Out for_input, Out for_weights) {
            const Recurrence call = recurrence(input, weights, heads, key_width, value_width, runs, states);
            self.recur_backward(call, {rows(gradient, call.input.count, output_width(call)),
                                       rows(for_states, call.states.count, call.states.width),
                                       rows(for_input, call.input.count, call.input.width),
                                       rows(for_weights, call.run_count, call.weights.count * call.weights.width)});
        },
        array("input"), optional("weights"), nb::arg("heads"), nb::arg("key_width"), nb::arg("value_width"),
        array("runs"), array("states"), array("gradient"), array("for_states"), array("for_input"),
        array("for_weights"));
}

void bind_rowwise(nb::class_<Kernels>& kernels) {
    kernels.def(
        "normalize",
        [](Self self, In input, List<const float> weight, List<const float> bias, float epsilon, bool centred,
           Out out) {
            const Index width = input.shape(1);
            self.normalize(rows(input), {items(weight, width), items(bias, width), epsilon, centred},
                           rows(out, input.shape(0), width));
        },
        array("input"), array("weight"), optional("bias"), nb::arg("epsilon"), nb::arg("centred"), array("out"));
    kernels.def(
        "normalize_backward",
        [](Self self, In input, List<const float> weight, float epsilon, bool centred, In gradient, Out out,
           Out weight_parts) {
            const Index count = input.shape(0), width = input.shape(1);
            self.normalize_backward(rows(input), {items(weight, width), nullptr, epsilon, centred},
                                    rows(gradient, count, width), rows(out, count, width),
                                    rows(weight_parts, weight_parts.shape(0), width));
        },
        array("input"), array("weight"), nb::arg("epsilon"), nb::arg("centred"), array("gradient"), array("out"),
        array("weight_parts"));
    kernels.def(
        "activate",
        [](Self self, Activation activation, In input, bool gated, Out out) {
            self.activate(activation, rows(input, out.shape(0), out.shape(1) << gated), gated, rows(out));
        },
        nb::arg("activation"), array("input"), nb::arg("gated"), array("out"));
    kernels.def(
        "activate_backward",
        [](Self self, Activation activation, In input, bool gated, In gradient, Out out) {
            const Index count = gradient.shape(0), width = gradient.shape(1) << gated;
            self.activate_backward(activation, rows(input, count, width), gated, rows(gradient),
                                   rows(out, count, width));
        },
        nb::arg("activation"), array("input"), nb::arg("gated"), array("gradient"), array("out"));
    kernels.def(
        "softmax",
        [](Self self, In logits, Out out) { self.softmax(rows(logits), rows(out, logits.shape(0), logits.shape(1))); },
        array("logits"), array("out"));
    kernels.def(
        "pick",
        [](Self self, In logits, List<const float> temperatures, List<const double> uniforms, List<std::int64_t> tokens,
           List<float> logprobs, List<float> entropies) {
            const Index count = logits.shape(0);
            require(logits.shape(1) > 0, "there are no tokens to pick from");
            self.pick(rows(logits), items(temperatures, count), items(uniforms, count),
                      uniforms.is_valid() ? items(tokens, count) : indices(tokens, count, logits.shape(1)),
                      items(logprobs, count), items(entropies, count));
        },
        array("logits"), array("temperatures"), optional("uniforms"), array("tokens"), array("logprobs"),
        array("entropies"));
    kernels.def(
        "pick_backward",
        [](Self self, In logits, List<const float> temperatures, Indices tokens, List<const float> gradients, Out out) {
            const Index count = logits.shape(0), width = logits.shape(1);
            self.pick_backward(rows(logits), items(temperatures, count), indices(tokens, count, width),
                               items(gradients, count), rows(out, count, width));
        },
        array("logits"), array("temperatures"), array("tokens"), array("gradients"), array("out"));
}

template <class T, class Stored>
Rows<T> kept_rows(const Matrix<Stored>& kept, Index width) {
    const Rows<Stored> checked = rows(kept, kept.shape(0), blocks(kKeptGroup, width) * kKeptWords);
    return {reinterpret_cast<T*>(checked.data), checked.count, checked.width, checked.stride};
}

void bind_training(nb::class_<Kernels>& kernels) {
    kernels.def(
        "keep",
        [](Self self, In values, Indices at, Matrix<std::int32_t> kept) {
            self.keep(rows(values), indices(at, values.shape(0), kept.shape(0)),
                      kept_rows<Word>(kept, values.shape(1)));
        },
        array("values"), array("rows"), array("kept"));
    kernels.def(
        "recall",
        [](Self self, Matrix<const std::int32_t> kept, Indices at, Out out) {
            self.recall(kept_rows<const Word>(kept, out.shape(1)), indices(at, out.shape(0), kept.shape(0)), rows(out));
        },
        array("kept"), array("rows"), array("out"));
    kernels.def(
        "sum_of_squares",
        [](Self self, List<const float> values) { return self.sum_of_squares(values.data(), values.size()); },
        array("values"));
    kernels.def(
        "adamw",
        [](Self self, List<float> weights, List<float> gradients, List<float> moments, bool bf16, double gradient_scale,
           double lr, double beta1, double beta2, double epsilon, double weight_decay, int step, Word seed) {
            const Index size = weights.size();
            self.adamw({weights.data(), items(gradients, size), items(moments, bf16 ? size : 2 * size), bf16, size,
                        float(gradient_scale), float(1 - lr * weight_decay), float(beta1), float(1 - beta1),
                        float(beta2), float(1 - beta2), float(lr / (1 - std::pow(beta1, step))),
                        float(1 / std::sqrt(1 - std::pow(beta2, step))), float(epsilon), seed});
        },
        array("weights"), array("gradients"), array("moments"), nb::arg("bf16"), nb::arg("gradient_scale"),
        nb::arg("lr"), nb::arg("beta1"), nb::arg("beta2"), nb::arg("epsilon"), nb::arg("weight_decay"), nb::arg("step"),
        nb::arg("seed"));
}

}  // namespace
}  // namespace posttrain

NB_MODULE(_native, module) {
    using namespace posttrain;
    nb::set_leak_warnings(false);  // back ends live as long as the process
    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::silu)
        .value("gelu_tanh", Activation::gelu_tanh)
        .value("tanh", Activation::tanh)
        .value("sigmoid", Activation::sigmoid)
        .value("softplus", Activation::softplus);

    nb::class_<Kernels> kernels(module, "Kernels");
    kernels.def_prop_ro("name", [](Self self) { return std::string(self.name); });
    bind_linear(kernels);
    bind_attention(kernels);
    bind_recurrence(kernels);
    bind_rowwise(kernels);
    bind_training(kernels);
    bind_layer(module, kernels);

    module.def("available", [] {
        nb::list found;
        for (const Kernels* const* table = available_kernels(); *table; ++table)
            found.append(nb::cast(*table, nb::rv_policy::reference));
        return found;
    });
    module.def("borrow_thread_pool", [](std::uintptr_t parallel_for, std::uintptr_t thread_count) {
        borrow_thread_pool(reinterpret_cast<ParallelFor>(parallel_for), reinterpret_cast<ThreadCount>(thread_count));
    });
}
