// Which instruction sets this processor runs.
#include <vector>

#include "api.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace posttrain {

extern const Kernels portable_kernels, avx2_kernels, avxvnni_kernels, avx512_kernels, amx_kernels, neon_kernels,
    i8mm_kernels;

namespace {

// Linux lends AMX's registers only to a process that asks for them.
[[maybe_unused]] bool has_amx() {
#if defined(POSTTRAIN_EMULATE_AVX512)
    return true;
#elif defined(__x86_64__) && defined(__linux__)
    constexpr unsigned kTilesAndBytes = 3u << 24, kRequestPermission = 0x1023, kTileData = 18;
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTilesAndBytes) == kTilesAndBytes &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef POSTTRAIN_EMULATE_AVX512
    const bool avx512 = avx2;
#else
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
#endif
    if (avx512 && has_amx()) found.push_back(&amx_kernels);
    if (avx512) found.push_back(&avx512_kernels);
#ifndef POSTTRAIN_EMULATE_AVX512
    constexpr unsigned kVnni = 1u << 4;
    if (unsigned a, b, c, d; avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & kVnni)
        found.push_back(&avxvnni_kernels);
#endif
    if (avx2) found.push_back(&avx2_kernels);
#elif defined(__aarch64__) && defined(__linux__)
    constexpr unsigned long kByteMatrices = 1ul << 13;  // HWCAP2_I8MM, which older C libraries lack
    const bool neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    if (neon && getauxval(AT_HWCAP2) & kByteMatrices) found.push_back(&i8mm_kernels);
    if (neon) found.push_back(&neon_kernels);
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
