// Loops that are compiled once for each instruction set, and picked when the library loads.
#pragma once

#include <cstring>

#if defined(__x86_64__)
#define PC_FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default"), flatten))
#else
#define PC_FOR_EACH_ISA __attribute__((flatten))
#endif

// No vector crosses a call, whose convention would differ between the clones: all are flattened.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace primcache {

constexpr int lanes = 16;
using Vector = float __attribute__((vector_size(lanes * sizeof(float))));

inline Vector load(const float *from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

inline void store(float *to, const Vector &vector) { std::memcpy(to, &vector, sizeof vector); }

} // namespace primcache
