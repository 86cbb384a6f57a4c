// Elements of any dtype and stride, read into float32 vectors and written from them.
#pragma once

#include <type_traits>

#include "kernels/isa/vectors.hpp"
#include "runtime/failure.hpp"

namespace primcache::PC_ISA {

constexpr int64_t bytes_of(pc_dtype dtype) {
    return dtype == PC_FLOAT32 ? 4 : dtype == PC_BOOL ? 1 : 2;
}

// Rounds to nearest, and ties to even.
inline Bits to_bfloat16(Vector x) {
    const Bits bits = bits_of(x);
    return (x != x ? ~Bits{} : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// How a dtype is stored. Encoded elements stand in the low bits of their lanes.
template <pc_dtype> struct Format;

template <> struct Format<PC_FLOAT32> {
    using Storage = uint32_t;
    static Vector decode(Bits bits) { return from_bits(bits); }
    static Bits encode(Vector x) { return bits_of(x); }
    static Vector read(const char *from) { return load(from); }
    static void write(char *to, Vector x) { store(to, x); }
};

template <> struct Format<PC_BFLOAT16> {
    using Storage = uint16_t;
    static Vector decode(Bits bits) { return from_bits(bits << 16); }
    static Bits encode(Vector x) { return to_bfloat16(x); }
    static Vector read(const char *from) { return decode(load_16_bits(from)); }
    static void write(char *to, Vector x) { store_16_bits(to, encode(x)); }
};

template <> struct Format<PC_FLOAT16> {
    using Storage = uint16_t;
    static Vector decode(Bits bits) { return from_float16(bits); }
    static Bits encode(Vector x) { return to_float16(x); }
    static Vector read(const char *from) { return load_float16(from); }
    static void write(char *to, Vector x) { store_float16(to, x); }
};

// Decodes to a number that is 0 only for false.
template <> struct Format<PC_BOOL> {
    using Storage = uint8_t;
    static Vector decode(Bits bits) { return __builtin_convertvector(Integers(bits), Vector); }
    static Vector read(const char *from) { return decode(load_8_bits(from)); }
};

template <pc_dtype dtype> constexpr std::integral_constant<pc_dtype, dtype> constant;

// Calls body with a floating dtype as a compile-time constant.
template <typename Body> auto with_constant(pc_dtype dtype, Body body) {
    switch (dtype) {
    case PC_BFLOAT16: return body(constant<PC_BFLOAT16>);
    case PC_FLOAT16: return body(constant<PC_FLOAT16>);
    default: return body(constant<PC_FLOAT32>);
    }
}

inline Vector rounded_to(pc_dtype dtype, Vector x) {
    return with_constant(dtype, [&](auto to) { return Format<to>::decode(Format<to>::encode(x)); });
}

// The functions below move `count` elements, from 1 to `lanes`, and take strides in bytes. When
// they read fewer than `lanes`, the other lanes are unspecified.

template <pc_dtype dtype> Vector read_strided(const char *from, int64_t stride, int count) {
    return Format<dtype>::decode(from_lanes<Bits>([&](int lane) -> uint32_t {
        return load<typename Format<dtype>::Storage>(from + (lane < count ? lane : 0) * stride);
    }));
}

template <pc_dtype dtype> void write_strided(char *to, int64_t stride, Vector x, int count) {
    const Bits bits = Format<dtype>::encode(x);
    for (int lane = 0; lane < count; ++lane) {
        const auto element = typename Format<dtype>::Storage(bits[lane]);
        std::memcpy(to + lane * stride, &element, sizeof element);
    }
}

// The ends of rows, out of line because every loop would otherwise carry a copy.
template <pc_dtype dtype>
[[gnu::noinline]] Vector read_few(const char *from, int64_t stride, int count) {
    return read_strided<dtype>(from, stride, count);
}

template <pc_dtype dtype> [[gnu::noinline]] void write_few(char *to, Vector x, int count) {
    write_strided<dtype>(to, bytes_of(dtype), x, count);
}

template <pc_dtype dtype> Vector read_repeated(const char *from) {
    return read_strided<dtype>(from, 0, lanes);
}

template <pc_dtype dtype = PC_FLOAT32> Vector read_adjacent(const char *from, int count) {
    if (count == lanes) return Format<dtype>::read(from);
    if constexpr (dtype == PC_FLOAT32)
        return load_first(from, count);
    else if constexpr (masks_narrow_lanes)
        return Format<dtype>::decode(bytes_of(dtype) == 1 ? load_first_8_bits(from, count)
                                                          : load_first_16_bits(from, count));
    else
        return read_few<dtype>(from, bytes_of(dtype), count);
}

template <pc_dtype dtype = PC_FLOAT32> void write_adjacent(char *to, Vector x, int count) {
    if (count == lanes)
        Format<dtype>::write(to, x);
    else if constexpr (dtype == PC_FLOAT32)
        store_first(to, x, count);
    else if constexpr (masks_narrow_lanes)
        store_first_16_bits(to, Format<dtype>::encode(x), count);
    else
        write_few<dtype>(to, x, count);
}

// Twice `lanes` adjacent elements, in an order that only `write_pair` knows. For bfloat16 it is the
// even ones and the odd ones, which takes no shuffles.
struct Pair {
    Vector first;
    Vector second;
};

template <pc_dtype dtype> Pair read_pair(const char *from) {
    if constexpr (dtype == PC_BFLOAT16)
        return {from_bits(load<Bits>(from) << 16), from_bits(load<Bits>(from) & 0xffff0000)};
    return {Format<dtype>::read(from), Format<dtype>::read(from + lanes * bytes_of(dtype))};
}

template <pc_dtype dtype> void write_pair(char *to, Pair pair) {
    if constexpr (dtype == PC_BFLOAT16)
        return store(to, from_bits(to_bfloat16(pair.first) | to_bfloat16(pair.second) << 16));
    Format<dtype>::write(to, pair.first);
    Format<dtype>::write(to + lanes * bytes_of(dtype), pair.second);
}

// Every other float32. The second load starts one float early, to end with the last element.
inline Vector read_alternate(const char *from, int count) {
    if (count < lanes) return read_few<PC_FLOAT32>(from, 8, count);
    const Vector low = load(from), high = load(from + 4 * (lanes - 1));
    return shuffle(low, high, [](int i) { return 2 * i < lanes ? 2 * i : 2 * i + 1; });
}

// Calls body(read), where read(from, count) is the fastest of the above for the stride.
template <pc_dtype dtype, typename Body> void with_reader(int64_t stride, Body body) {
    if (stride == bytes_of(dtype))
        return body([](const char *from, int count) { return read_adjacent<dtype>(from, count); });
    if (stride == 0) return body([](const char *from, int) { return read_repeated<dtype>(from); });
    if constexpr (dtype == PC_FLOAT32)
        if (stride == 8)
            return body([](const char *from, int count) { return read_alternate(from, count); });
    body([=](const char *from, int count) { return read_strided<dtype>(from, stride, count); });
}

} // namespace primcache::PC_ISA
