// The operations of portable.hpp, for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "kernels/isa/vector_types.hpp"

namespace primcache::PC_ISA {

inline Vector fused(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
inline Vector exactly_fused(Vector a, Vector b, Vector c) { return fused(a, b, c); }
inline Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
inline Vector smaller(Vector a, Vector b) { return _mm256_min_ps(a, b); }
inline Vector sqrt(Vector x) { return _mm256_sqrt_ps(x); }
inline bool any(Integers condition) { return _mm256_movemask_ps(__m256(condition)) != 0; }

inline Vector load_first(const char *from, int count) {
    return _mm256_maskload_ps(reinterpret_cast<const float *>(from), __m256i(first_lanes(count)));
}

// In pieces, because AMD's masked store is slow.
inline void store_first(char *to, Vector vector, int count) {
    __m128 rest = _mm256_castps256_ps128(vector);
    if (count & 4) {
        std::memcpy(to, &rest, 16);
        rest = _mm256_extractf128_ps(vector, 1);
        to += 16;
    }
    if (count & 2) {
        std::memcpy(to, &rest, 8);
        rest = _mm_movehl_ps(rest, rest);
        to += 8;
    }
    if (count & 1) std::memcpy(to, &rest, 4);
}

inline __m128i packed(Bits bits) {
    return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)),
                            _mm256_extracti128_si256(__m256i(bits), 1));
}

inline __m128i load_packed(const char *from) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i_u *>(from));
}

inline void store_packed(char *to, __m128i shorts) { std::memcpy(to, &shorts, sizeof shorts); }
inline __m128i packed_float16(Vector x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

inline Bits load_8_bits(const char *from) {
    return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

inline void store_8_bits(char *to, Bits bits) {
    const __m128i shorts = packed(bits), bytes = _mm_packus_epi16(shorts, shorts);
    std::memcpy(to, &bytes, lanes);
}

inline Bits load_16_bits(const char *from) {
    return Bits(_mm256_cvtepu16_epi32(load_packed(from)));
}
inline void store_16_bits(char *to, Bits bits) { store_packed(to, packed(bits)); }
inline Vector from_float16(Bits half) { return _mm256_cvtph_ps(packed(half)); }
inline Bits to_float16(Vector x) { return Bits(_mm256_cvtepu16_epi32(packed_float16(x))); }
inline Vector load_float16(const char *from) { return _mm256_cvtph_ps(load_packed(from)); }
inline void store_float16(char *to, Vector x) { store_packed(to, packed_float16(x)); }

inline Bits byte_products(Bits unsigned_bytes, Bits signed_bytes) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes));
    return Bits(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// Only for a processor with AVX-VNNI. An intrinsic would need a build of its own.
inline Bits add_byte_dots(Bits sums, Bits unsigned_bytes, Bits signed_bytes) {
#if defined(PC_EMULATES)
    return sums + byte_products(unsigned_bytes, signed_bytes);
#endif
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sums;
}

// AVX2 has no such instructions.
constexpr bool masks_narrow_lanes = false;
Bits load_first_8_bits(const char *from, int count);
Bits load_first_16_bits(const char *from, int count);
void store_first_16_bits(char *to, Bits bits, int count);
Vector add_bfloat16_dots(Vector sums, Bits a, Bits b);

} // namespace primcache::PC_ISA
