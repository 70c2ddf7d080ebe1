// Softmax over the vocabulary. Drawing a token and scoring one are the same function, so they agree.
#pragma once

#include "../runtime.h"
#include "../simd/vector.h"

namespace posttrain {
namespace {

class Distribution {
   public:
    Distribution(const float* logits, Index size, float temperature)
        : logits_(logits), size_(size), sharpness_(1 / temperature), running_(blocks_of(kChunk, size)) {
        Floats peaks = kAbsent;
        for (Index at = 0; at < size; at += kLanes) peaks = max(peaks, load(logits, at, size, kAbsent));
        peak_ = max_of(peaks);
        // Chunks are added in double precision, or a long tail would vanish beside the likeliest token.
        for (Index chunk = 0; chunk * kChunk < size; ++chunk) {
            Floats weights = 0.0f, moments = 0.0f;
            for (Index at = chunk * kChunk; at < least(size, (chunk + 1) * kChunk); at += kLanes) {
                const Floats exponent = exponents(at), weight = exp(exponent);
                weights = weights + weight;
                moments = fma(weight, max(-1e4f, exponent), moments);
            }
            running_[chunk] = total_ += sum_of(weights);
            moment_ += sum_of(moments);
        }
    }

    POSTTRAIN_INLINE Floats probabilities(Index at) const { return exp(exponents(at)) * float(1 / total_); }
    float logprob(Index token) const { return (logits_[token] - peak_) * sharpness_ - __builtin_log(total_); }
    float entropy() const { return __builtin_log(total_) - moment_ / total_; }

    Index likeliest() const {
        Index token = 0;
        while (token + 1 < size_ && logits_[token] != peak_) ++token;
        return token;
    }

    // The token at which the cumulative probability passes `uniform`. It is never one of probability zero.
    Index quantile(double uniform) const {
        const double target = uniform * total_;
        Index chunk = 0;
        while ((chunk + 1) * kChunk < size_ && running_[chunk] <= target) ++chunk;
        double sum = chunk ? running_[chunk - 1] : 0;
        Index token = -1;
        for (Index at = chunk * kChunk; at < least(size_, (chunk + 1) * kChunk); at += kLanes) {
            float weights[kLanes];
            store(weights, exp(exponents(at)));
            for (Index lane = 0; lane < kLanes; ++lane)
                if (weights[lane] > 0) {
                    token = at + lane;
                    if ((sum += weights[lane]) > target) return token;
                }
        }
        return token < 0 ? likeliest() : token;
    }

   private:
    static constexpr Index kChunk = 256;
    static constexpr float kAbsent = -__builtin_inff();

    POSTTRAIN_INLINE Floats exponents(Index at) const {
        return (load(logits_, at, size_, kAbsent) - peak_) * sharpness_;
    }

    const float* logits_;
    Index size_;
    float sharpness_, peak_;
    double total_ = 0, moment_ = 0;
    Scratch<double> running_;
};

void softmax(Input logits, Output output) {
    for_each_row(logits.count, logits.width, [&](Index row) {
        const Distribution distribution(logits[row], logits.width, 1);
        for (Index at = 0; at < logits.width; at += kLanes)
            store(output[row], at, logits.width, distribution.probabilities(at));
    });
}

void pick(Input logits, const float* temperatures, const double* uniforms, std::int64_t* tokens, float* logprobs,
          float* entropies) {
    for_each_row(logits.count, logits.width, [&](Index row) {
        const Distribution distribution(logits[row], logits.width, temperatures[row]);
        if (uniforms) tokens[row] = uniforms[row] < 0 ? distribution.likeliest() : distribution.quantile(uniforms[row]);
        logprobs[row] = distribution.logprob(tokens[row]);
        entropies[row] = distribution.entropy();
    });
}

void pick_backward(Input logits, const float* temperatures, const std::int64_t* tokens, const float* logprob_gradients,
                   Output result) {
    for_each_row(logits.count, logits.width, [&](Index row) {
        const Distribution distribution(logits[row], logits.width, temperatures[row]);
        const float gradient = logprob_gradients[row] / temperatures[row];
        for (Index at = 0; at < logits.width; at += kLanes)
            store(result[row], at, logits.width, distribution.probabilities(at) * -gradient);
        result[row][tokens[row]] += gradient;
    });
}

}  // namespace
}  // namespace posttrain
