// The orthonormal rotation that both sides of an int8 product go through. It leaves the product as
// it was, and spreads an outlier over 64 values, so that one scale suits a whole row.
//
// It flips some signs and then applies Hadamard's matrix. Every instruction set adds in the same
// order, and so gets the same bits.
#pragma once

#include "kernels/formats/elements.hpp"
#include "kernels/formats/matrix.hpp"

namespace primcache::PC_ISA {

constexpr int block_vectors = rotation_size / lanes;
using Block = Vector[block_vectors];

// Hadamard's matrix alone would gather a block's mean into one outlier. These signs are a bent
// function, which it maps to values of equal magnitude. The eighth makes the rotation orthonormal.
inline Vector signed_eighths(int vector) {
    return from_lanes([&](int lane) {
        const int index = vector * lanes + lane;
        return __builtin_parity(index & index >> 3) ? -0.125f : 0.125f;
    });
}

template <int distance = 1> void hadamard(Block &block) {
#pragma GCC unroll 16
    for (int i = 0; i < block_vectors; ++i) {
        const Vector x = block[i];
        if constexpr (distance < lanes) {
            const Vector signs = from_lanes([](int lane) { return lane & distance ? -1.f : 1.f; });
            block[i] = fused(x, signs, shuffle(x, x, [](int lane) { return lane ^ distance; }));
        } else if (constexpr int apart = distance / lanes; !(i & apart)) {
            block[i] = x + block[i + apart];
            block[i + apart] = x - block[i + apart];
        }
    }
    if constexpr (2 * distance < rotation_size) hadamard<2 * distance>(block);
}

inline void rotate(Block &block) {
#pragma GCC unroll 16
    for (int i = 0; i < block_vectors; ++i) block[i] *= signed_eighths(i);
    hadamard(block);
}

inline void rotate_back(Block &block) {
    hadamard(block);
#pragma GCC unroll 16
    for (int i = 0; i < block_vectors; ++i) block[i] *= signed_eighths(i);
}

// A rotated row is its floats times 2^exponent. The exponent is 0 unless the row is huge or tiny,
// and keeps the floats so near 1 that no product of two scales and a sum leaves float32's range.
struct Rotated {
    float low;  // the least float, or 0 if that is less
    float high; // the greatest, or 0 if that is greater; NaN if the row was not finite
    int exponent;
};

// Writes rotated_size(inner) floats, unless `high` is NaN. `to` may be the same memory as `from`.
Rotated rotate_row(const char *from, pc_dtype dtype, int64_t inner, float *to);

// Adding this leaves no bits for a fraction.
constexpr float rounder = 0x1.8p23f;

// Rounds to nearest, and ties to even, for |x| < 2^22.
inline Bits nearest_integers(Vector x) { return bits_of(x + rounder) - bits_of(splat(rounder)); }

} // namespace primcache::PC_ISA
