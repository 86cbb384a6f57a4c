// The operations that each instruction set does in its own way, here for any processor. The
// comments in this file are the contracts of all the versions. With 16 lanes, it is the
// stand-in for AVX-512 in a build for tests.
#pragma once

#include <cmath>

#include "kernels/isa/vector_types.hpp"

namespace primcache::PC_ISA {

// a * b + c, with one rounding only where the instruction set has that.
inline Vector fused(Vector a, Vector b, Vector c) { return a * b + c; }

// a * b + c, where the product is never rounded on its own.
inline Vector exactly_fused(Vector a, Vector b, Vector c) {
    return from_lanes([&](int lane) { return float(double(a[lane]) * b[lane] + c[lane]); });
}

// Both give `b` if either is NaN.
inline Vector larger(Vector a, Vector b) { return a > b ? a : b; }
inline Vector smaller(Vector a, Vector b) { return a < b ? a : b; }

inline Vector sqrt(Vector x) {
    return from_lanes([&](int lane) { return std::sqrt(x[lane]); });
}

inline bool any(Integers condition) {
    int32_t found = 0;
    for (int lane = 0; lane < lanes; ++lane) found |= condition[lane];
    return found != 0;
}

// These two touch only the first `count` floats, for 0 < count < lanes. Other lanes load as 0.
inline Vector load_first(const char *from, int count) {
    return from_lanes([&](int lane) { return lane < count ? load<float>(from + 4 * lane) : 0.f; });
}

inline void store_first(char *to, Vector vector, int count) {
    for (int lane = 0; lane < count; ++lane) {
        const float value = vector[lane];
        std::memcpy(to + 4 * lane, &value, 4);
    }
}

// Narrow integers in memory are the low bits of their lanes, whose other bits are 0.
inline Bits load_8_bits(const char *from) {
    return from_lanes<Bits>([&](int lane) -> uint32_t { return load<uint8_t>(from + lane); });
}

inline void store_8_bits(char *to, Bits bits) {
    for (int lane = 0; lane < lanes; ++lane) to[lane] = char(bits[lane]);
}

using Shorts = uint16_t __attribute__((vector_size(lanes * 2)));

inline Bits load_16_bits(const char *from) {
    return __builtin_convertvector(load<Shorts>(from), Bits);
}

inline void store_16_bits(char *to, Bits bits) {
    const Shorts shorts = __builtin_convertvector(bits, Shorts);
    std::memcpy(to, &shorts, sizeof shorts);
}

// Whether one instruction moves the first `count` narrow integers, as these three do. Only then
// are they called.
constexpr bool masks_narrow_lanes = lanes == 16;

inline Bits load_first_8_bits(const char *from, int count) {
    char bytes[lanes] = {};
    std::memcpy(bytes, from, count);
    return load_8_bits(bytes);
}

inline Bits load_first_16_bits(const char *from, int count) {
    char bytes[2 * lanes] = {};
    std::memcpy(bytes, from, 2 * count);
    return load_16_bits(bytes);
}

inline void store_first_16_bits(char *to, Bits bits, int count) {
    char bytes[2 * lanes];
    store_16_bits(bytes, bits);
    std::memcpy(to, bytes, 2 * count);
}

inline Vector from_float16(Bits half) {
    constexpr uint32_t rebias = (127 - 15) << 23;
    const Bits magnitude = half & 0x7fff;
    const Bits normal = (magnitude << 13) + rebias;
    // The last place of 0.5 is 2^-24, which is the unit of float16's subnormals.
    const Bits subnormal = bits_of(from_bits(bits_of(splat(0.5f)) | magnitude) - 0.5f);
    const Bits finite = magnitude < 0x400 ? subnormal : normal;
    return from_bits((magnitude < 0x7c00 ? finite : normal + rebias) | (half & 0x8000) << 16);
}

// Rounds to nearest, and ties to even.
inline Bits to_float16(Vector x) {
    constexpr uint32_t rebias = (127 - 15) << 23;
    const Bits bits = bits_of(x) & 0x7fffffff;
    const Vector magnitude = from_bits(bits);
    const Bits normal = (bits - rebias + 0xfff + (bits >> 13 & 1)) >> 13;
    const Bits subnormal = bits_of(magnitude + 0.5f) - bits_of(splat(0.5f));
    const Bits finite = magnitude < 0x1p-14f ? subnormal : normal;
    const Bits special = x != x ? (bits >> 13 & 0x3ff) | 0x7e00 : Bits{} + 0x7c00;
    return (magnitude < 0x1p16f ? finite : special) | (bits_of(x) >> 16 & 0x8000);
}

inline Vector load_float16(const char *from) { return from_float16(load_16_bits(from)); }
inline void store_float16(char *to, Vector x) { store_16_bits(to, to_float16(x)); }

// In each lane, the sum of four products of a uint8 and an int8. The first two must add up to an
// int16, and so must the last two.
inline Bits byte_products(Bits unsigned_bytes, Bits signed_bytes) {
    using Halves = uint16_t __attribute__((vector_size(lanes * 4)));
    using SignedHalves = int16_t __attribute__((vector_size(lanes * 4)));
    const Halves a = Halves(unsigned_bytes), b = Halves(signed_bytes);
    const Bits pairs = Bits((a & 0xff) * Halves(SignedHalves(b << 8) >> 8) +
                            (a >> 8) * Halves(SignedHalves(b) >> 8));
    return Bits((Integers(pairs << 16) >> 16) + (Integers(pairs) >> 16));
}

// Adds each lane's four such products to it, whatever their size, as VPDPBUSD does.
inline Bits add_byte_dots(Bits sums, Bits unsigned_bytes, Bits signed_bytes) {
    for (int shift = 0; shift < 32; shift += 8)
        sums +=
            (unsigned_bytes >> shift & 0xff) * Bits(Integers(signed_bytes << (24 - shift)) >> 24);
    return sums;
}

// Adds each lane's two products of bfloat16 to it, the upper one first, as VDPBF16PS does. Like
// that, it takes subnormal factors and sums for 0.
inline Vector add_bfloat16_dots(Vector sums, Bits a, Bits b) {
    const auto flushed = [](Bits x) {
        return from_bits((x & 0x7f800000) == 0 ? x & 0x80000000 : x);
    };
    for (const int shift : {0, 16}) {
        const auto factor = [&](Bits pair) { return flushed(pair << shift & 0xffff0000); };
        sums = flushed(bits_of(exactly_fused(factor(a), factor(b), sums)));
    }
    return sums;
}

} // namespace primcache::PC_ISA
