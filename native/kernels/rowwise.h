// Rotary positions, norms and activations. A row's last values take the same code as the rest.
#pragma once

#include "../runtime.h"
#include "../simd/vector.h"

namespace posttrain {
namespace {

// Rounds as transformers' `x * cos + rotate_half(x) * sin` does, so a fused layer equals a plain one.
void rotate(Input input, Input cos, Input sin, bool backward, Output output) {
    const Index half = cos.width / 2;
    for_each_row(input.count, input.width, [&](Index row) {
        for (Index at = 0; at < half; at += kLanes) {
            const Floats cosine = load(cos[row], at, half), sine = load(sin[row], at, half) * (backward ? -1.0f : 1.0f);
            for (Index head = 0; head < input.width; head += cos.width) {
                const Floats first = load(input[row] + head, at, half),
                             second = load(input[row] + head + half, at, half);
                store(output[row] + head, at, half, first * cosine - second * sine);
                store(output[row] + head + half, at, half, second * cosine + first * sine);
            }
        }
    });
}

// A row with its mean (for LayerNorm) and its size taken out.
class Standardized {
   public:
    Standardized(const float* row, Index width, const Norm& norm) : row_(row), width_(width) {
        Floats sums = 0.0f, squares = 0.0f;
        if (norm.centred) {
            for (Index at = 0; at < width; at += kLanes) sums = sums + load(row, at, width);
            mean_ = sum_of(sums) / width;
        }
        for (Index at = 0; at < width; at += kLanes) squares = fma(centred(at), centred(at), squares);
        factor = 1 / __builtin_sqrtf(sum_of(squares) / width + norm.epsilon);
    }
    POSTTRAIN_INLINE Floats operator()(Index at) const { return centred(at) * factor; }
    float factor;

   private:
    POSTTRAIN_INLINE Floats centred(Index at) const { return load(row_, at, width_, mean_) - mean_; }
    const float* row_;
    Index width_;
    float mean_ = 0;
};

void normalize(Input input, Norm norm, Output output) {
    const Index width = input.width;
    for_each_row(input.count, width, [&](Index row) {
        const Standardized unit(input[row], width, norm);
        for (Index at = 0; at < width; at += kLanes) {
            const Floats scaled = unit(at) * load(norm.weight, at, width);
            store(output[row], at, width, norm.bias ? scaled + load(norm.bias, at, width) : scaled);
        }
    });
}

// Each row of `weight_parts` gets the weight's gradient over a fixed share of the rows, for the caller to add up.
void normalize_backward(Input input, Norm norm, Input output_gradient, Output result, Output weight_parts) {
    const Index width = input.width, parts = weight_parts.count;
    in_parallel(parts, [&](Index part) {
        std::memset(weight_parts[part], 0, width * sizeof(float));
        for (Index row = input.count * part / parts; row < input.count * (part + 1) / parts; ++row) {
            const Standardized unit(input[row], width, norm);
            Floats sums = 0.0f, alongs = 0.0f;
            for (Index at = 0; at < width; at += kLanes) {
                const Floats incoming = load(output_gradient[row], at, width),
                             gradient = incoming * load(norm.weight, at, width);
                store(weight_parts[part], at, width, fma(incoming, unit(at), load(weight_parts[part], at, width)));
                sums = sums + gradient;
                alongs = fma(gradient, unit(at), alongs);
            }
            const float mean = norm.centred ? sum_of(sums) / width : 0, along = sum_of(alongs) / width;
            for (Index at = 0; at < width; at += kLanes) {
                const Floats gradient = load(output_gradient[row], at, width) * load(norm.weight, at, width);
                store(result[row], at, width, (gradient - mean - unit(at) * along) * unit.factor);
            }
        }
    });
}

struct Activated {
    Floats value, slope;
};

// SiLU and the tanh form of GELU are both x times the sigmoid of a polynomial in x.
POSTTRAIN_INLINE Activated activated(Activation activation, Floats x) {
    if (activation == Activation::tanh) {
        const Floats value = tanh(x);
        return {value, 1.0f - value * value};
    }
    if (activation == Activation::sigmoid) {
        const Floats value = sigmoid(x);
        return {value, value * (1.0f - value)};
    }
    if (activation == Activation::softplus) return {max(0.0f, x) + log1p(exp(min(x, 0.0f - x))), sigmoid(x)};
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // twice the root of 2 / pi
    const bool gelu = activation == Activation::gelu_tanh;
    const Floats gate = sigmoid(gelu ? x * fma(x * x, kCubic, kLinear) : x);
    const Floats inner_slope = gelu ? fma(x * x, 3 * kCubic, kLinear) : 1.0f;
    return {x * gate, gate * fma(x * inner_slope, 1.0f - gate, 1.0f)};
}

// A gated row is two halves: the first is activated, and multiplied by the second.
void activate(Activation activation, Input input, bool gated, Output output) {
    const Index width = output.width;
    for_each_row(input.count, width, [&](Index row) {
        for (Index at = 0; at < width; at += kLanes) {
            const Floats value = activated(activation, load(input[row], at, width)).value;
            store(output[row], at, width, gated ? value * load(input[row] + width, at, width) : value);
        }
    });
}

void activate_backward(Activation activation, Input input, bool gated, Input output_gradient, Output result) {
    const Index width = output_gradient.width;
    for_each_row(input.count, width, [&](Index row) {
        for (Index at = 0; at < width; at += kLanes) {
            const Activated first = activated(activation, load(input[row], at, width));
            const Floats incoming = load(output_gradient[row], at, width), gradient = incoming * first.slope;
            store(result[row], at, width, gated ? gradient * load(input[row] + width, at, width) : gradient);
            if (gated) store(result[row] + width, at, width, incoming * first.value);
        }
    });
}

}  // namespace
}  // namespace posttrain
