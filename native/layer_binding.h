// DenseLayer for Python. Its weights are checked once, and held for as long as it lives.
#pragma once

#include <nanobind/stl/array.h>

#include "arguments.h"
#include "layer.h"

namespace posttrain {
namespace {

template <class T>
using Four = std::array<T, 4>;

struct HeldLayer {
    DenseLayer layer;
    Index head_width, window;
    float scale;
    Four<PackedWords> words;
    Four<PackedScales> scales;
    Four<List<const float>> biases, norms;
};

HeldLayer hold_layer(const Kernels& kernels, Four<PackedWords> words, Four<PackedScales> scales,
                     Four<List<const float>> biases, Four<List<const float>> norms, Four<Index> widths, float epsilon,
                     Activation activation, int activation_bits, Index head_width, Index window, float scale) {
    const auto [width, queries, keys, inner] = widths;
    require(width > 0 && queries > 0 && keys > 0 && inner > 0 && head_width % 2 == 0, "a width is out of range");
    require(norms[0].is_valid() && norms[1].is_valid(), "a layer needs its two norms");
    const auto product = [&](int i, Index outputs, Index inputs) {
        return DenseLayer::Product{packed(words[i], scales[i], outputs, inputs), items(biases[i], outputs)};
    };
    const auto norm = [&](int i, Index size) { return Norm{items(norms[i], size), nullptr, epsilon, false}; };
    const DenseLayer layer{kernels,
                           product(0, queries + 2 * keys, width),
                           product(1, width, queries),
                           product(2, 2 * inner, width),
                           product(3, width, inner),
                           norm(0, width),
                           norm(1, width),
                           norm(2, head_width),
                           norm(3, head_width),
                           activation,
                           activation_bits};
    return {layer, head_width, window, scale, words, scales, biases, norms};
}

void run_layer(const HeldLayer& held, In hidden, In cos, In sin, SlotMapping slot_mapping, CacheArray memory,
               Blocks block_table, Out inner_out, Out out) {
    const DenseLayer& layer = held.layer;
    const Index count = slot_mapping.shape(0), width = layer.output.packed.outputs;
    const DenseLayer::Inner inner = layer.split(rows(inner_out, count, layer.inner_width()));
    const Attention call =
        attention(inner.queries, inner.keys, inner.values, slot_mapping, held.head_width, held.window, held.scale, 0);
    layer.run(rows(hidden, count, width), rows(cos, count, held.head_width), rows(sin, count, held.head_width), call,
              cache(memory, block_table, call), inner, rows(out, count, width));
}

void bind_layer(nb::module_& module, nb::class_<Kernels>& kernels) {
    nb::class_<HeldLayer>(module, "DenseLayer")
        .def_prop_ro("inner_width", [](const HeldLayer& held) { return held.layer.inner_width(); })
        .def("run", run_layer, array("hidden"), array("cos"), array("sin"), array("places"), array("cache"),
             optional("block_table"), array("inner"), array("out"));
    kernels.def("fuse", hold_layer, array("words"), array("scales"), optional("biases"), optional("norms"),
                nb::arg("widths"), nb::arg("epsilon"), nb::arg("activation"), nb::arg("activation_bits"),
                nb::arg("head_width"), nb::arg("window"), nb::arg("scale"));
}

}  // namespace
}  // namespace posttrain
