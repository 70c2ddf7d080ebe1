// Which instruction sets this processor runs.
#include <vector>

#include "api.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace posttrain {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

namespace {

std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef POSTTRAIN_EMULATE_AVX512
    const bool avx512 = avx2;
#else
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
#endif
    if (avx512) found.push_back(&avx512_kernels);
    if (avx2) found.push_back(&avx2_kernels);
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
    found.push_back(&neon_kernels);  // every Apple silicon Mac has the dot-product extension
#endif
    found.push_back(&portable_kernels);
    found.push_back(nullptr);
    return found;
}

}  // namespace

const Kernels* const* available_kernels() {
    static const std::vector<const Kernels*> found = detect();
    return found.data();
}

}  // namespace posttrain
