#include "runtime/special.hpp"

#include <cmath>
#include <cstring>

#include "runtime/threads.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
// A scan only compares, so its answer is the same in every clone and needs no switch.
#define PC_FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default"), flatten))
#else
#define PC_FOR_EACH_ISA __attribute__((flatten))
#endif

namespace primcache {
namespace {

constexpr int64_t serial_scan_elements = 16384;

float from_bits(uint32_t bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

float from_bfloat16(uint16_t bits) { return from_bits(uint32_t{bits} << 16); }

// Exact for normal numbers, infinities and NaN; a subnormal comes out below 2^-14 as well.
float from_float16(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7fffu;
    const uint32_t bias = magnitude >= 0x7c00u ? 224u : 112u;
    return from_bits((bits & 0x8000u) << 16 | ((magnitude << 13) + (bias << 23)));
}

template <typename Element, typename Widen>
bool scan_as(const pc_scan &scan, const char *data, int64_t begin, int64_t end, Widen widen) {
    const Element *elements = reinterpret_cast<const Element *>(data);
    const float low = scan.low, high = scan.high, tiny = scan.tiny;
    int found = 0;
    if (tiny > 0) {
        for (int64_t i = begin; i < end; ++i) {
            const float x = widen(elements[i]);
            found |= !(x >= low) | (x > high) | ((x != 0) & (std::fabs(x) < tiny));
        }
    } else {
        for (int64_t i = begin; i < end; ++i) {
            const float x = widen(elements[i]);
            found |= !(x >= low) | (x > high);
        }
    }
    return found;
}

PC_FOR_EACH_ISA bool scan_share(const pc_scan &scan, const char *data, int64_t begin, int64_t end) {
    switch (scan.dtype) {
    case PC_BFLOAT16: return scan_as<uint16_t>(scan, data, begin, end, from_bfloat16);
    case PC_FLOAT16: return scan_as<uint16_t>(scan, data, begin, end, from_float16);
    default: return scan_as<float>(scan, data, begin, end, [](float x) { return x; });
    }
}

bool take_own_invalid_flag() {
#if defined(__x86_64__)
    const unsigned state = _mm_getcsr();
    if (!(state & _MM_EXCEPT_INVALID)) return false;
    _mm_setcsr(state & ~_MM_EXCEPT_INVALID);
#endif
    return true;
}

} // namespace

bool has_special(const pc_scan &scan, const char *data) {
    std::atomic<bool> found{false};
    in_parallel(scan.count, serial_scan_elements, [&](int64_t begin, int64_t end) {
        if (scan_share(scan, data, begin, end)) found = true;
    });
    return found;
}

bool take_invalid_flag(int threads) {
    if (threads == 1) return take_own_invalid_flag();
    bool raised = false;
#pragma omp parallel num_threads(threads) reduction(|| : raised)
    raised = take_own_invalid_flag();
    return raised;
}

} // namespace primcache
