// Vectors and their operations, for the instruction set that this file is being compiled for.
#pragma once

#if defined(__AVX512F__)
#include "kernels/isa/avx512.hpp"
#elif defined(__AVX2__) && PC_LANES == 8
#include "kernels/isa/avx2.hpp"
#else
#include "kernels/isa/portable.hpp"
#endif

namespace primcache::PC_ISA {

constexpr float infinity = __builtin_inff();

inline Vector abs(Vector x) { return from_bits(bits_of(x) & 0x7fffffff); }

inline Vector to_float(Integers x) { return __builtin_convertvector(x, Vector); }

// Unlike `larger` and `smaller`, these give NaN if either operand is NaN. The bits of a true
// comparison are a NaN.
inline Vector maximum(Vector a, Vector b) {
    return from_bits(bits_of(larger(a, b)) | Bits(a != a));
}
inline Vector minimum(Vector a, Vector b) {
    return from_bits(bits_of(smaller(a, b)) | Bits(a != a));
}

// Lane i is lane source(i) of `a` followed by `b`.
template <typename Source> Vector shuffle(Vector a, Vector b, Source source) {
#if defined(__clang__)
    return from_lanes([&](int i) { return (source(i) < lanes ? a : b)[source(i) % lanes]; });
#else
    return __builtin_shuffle(a, b, from_lanes<Integers>(source));
#endif
}

// Combines all lanes, in a fixed order.
template <int distance = lanes / 2, typename Combine> float fold(Vector x, Combine combine) {
    x = combine(x, shuffle(x, x, [](int i) { return i ^ distance; }));
    if constexpr (distance == 1)
        return x[0];
    else
        return fold<distance / 2>(x, combine);
}

inline float sum_of_lanes(Vector x) {
    return fold(x, [](Vector a, Vector b) { return a + b; });
}

// Unspecified if a lane is NaN.
inline float largest_lane(Vector x) {
    return fold(x, [](Vector a, Vector b) { return larger(a, b); });
}

// Swaps the off-diagonal blocks of each size in turn.
template <int block = lanes / 2> void transpose(Vector (&rows)[lanes]) {
#pragma GCC unroll 16
    for (int row = 0; row < lanes; ++row) {
        if (row & block) continue;
        const Vector upper = rows[row], lower = rows[row + block];
        const auto left = [](int i) { return i & block ? lanes + i - block : i; };
        rows[row] = shuffle(upper, lower, left);
        rows[row + block] = shuffle(upper, lower, [&](int i) { return left(i) + block; });
    }
    if constexpr (block > 1) transpose<block / 2>(rows);
}

// Calls body(index, count) for each vector of a row. Only the last may have count < lanes.
template <typename Body> void for_each_vector(int64_t length, Body body) {
    int64_t index = 0;
    for (; index + lanes <= length; index += lanes) body(index, lanes);
    if (index < length) body(index, int(length & (lanes - 1)));
}

} // namespace primcache::PC_ISA
