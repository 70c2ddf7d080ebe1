// A whole Llama-like layer in one call, so that a decode step spends almost no time in Python.
// It only strings the kernels together, and so gives the bits that calling them one by one does.
#pragma once

#include "api.h"
#include "runtime.h"

namespace posttrain {

namespace {

struct DenseLayer {
    struct Product {
        Packed packed;
        const float* bias;
    };

    const Kernels& kernels;
    Product qkv, output, gate_up, down;
    Norm first_norm, second_norm, query_norm, key_norm;  // the last two may have no weight, and are then skipped
    Activation activation;
    int activation_bits;

    // The columns of `inner` hold the results that a backward pass needs, apart from the layer's own.
    struct Inner {
        Output queries, keys, values, qkv, attended, middle, gate_up;
    };

    Index inner_width() const {
        return qkv.packed.outputs + output.packed.inputs + output.packed.outputs + gate_up.packed.outputs;
    }

    Inner split(Output inner) const {
        const auto columns = [&](Index from, Index width) {
            return Output{inner.data + from, inner.count, width, inner.stride};
        };
        const Index wide = output.packed.inputs, all = qkv.packed.outputs, narrow = (all - wide) / 2,
                    width = output.packed.outputs;
        return {columns(0, wide),
                columns(wide, narrow),
                columns(wide + narrow, narrow),
                columns(0, all),
                columns(all, wide),
                columns(all + wide, width),
                columns(all + wide + width, gate_up.packed.outputs)};
    }

    // `attention` reads the queries, keys and values of `inner`.
    void run(Input hidden, Input cos, Input sin, Attention attention, Cache cache, const Inner& inner,
             Output result) const {
        const Matrix normed(hidden.count, hidden.width), gated(hidden.count, down.packed.inputs);
        const Matrix queries(hidden.count, inner.queries.width), keys(hidden.count, inner.keys.width);
        kernels.normalize(hidden, first_norm, normed.rows);
        multiply(normed.rows, qkv, {}, inner.qkv);
        attention.queries = turn(attention.queries, query_norm, cos, sin, queries.rows);
        attention.keys = turn(attention.keys, key_norm, cos, sin, keys.rows);
        kernels.attend(attention, cache, inner.attended);
        multiply(inner.attended, output, hidden, inner.middle);
        kernels.normalize(inner.middle, second_norm, normed.rows);
        multiply(normed.rows, gate_up, {}, inner.gate_up);
        kernels.activate(activation, inner.gate_up, true, gated.rows);
        multiply(gated.rows, down, inner.middle, result);
    }

   private:
    struct Matrix {
        const Scratch<float> memory;
        const Output rows;
        Matrix(Index count, Index width) : memory(count * width), rows{memory, count, width, width} {}
    };

    void multiply(Input input, const Product& by, Input residual, Output result) const {
        kernels.linear(input, by.packed, activation_bits, nullptr, by.bias, residual, result);
    }

    Input turn(Input heads, const Norm& norm, Input cos, Input sin, Output result) const {
        for (Index at = 0; norm.weight && at < heads.width; at += cos.width)
            kernels.normalize({heads.data + at, heads.count, cos.width, heads.stride}, norm,
                              {result.data + at, result.count, cos.width, result.stride});
        kernels.rotate(norm.weight ? Input(result) : heads, cos, sin, false, result);
        return result;
    }
};

}  // namespace
}  // namespace posttrain
