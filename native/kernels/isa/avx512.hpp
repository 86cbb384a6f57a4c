// The operations of portable.hpp, for AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#include "kernels/isa/vector_types.hpp"

namespace primcache::PC_ISA {

// GCC 12 warns of an uninitialised value inside many unmasked intrinsics. With this mask, the
// masked ones compile to the same instructions.
constexpr __mmask16 every_lane = 0xffff;

inline Vector fused(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
inline Vector exactly_fused(Vector a, Vector b, Vector c) { return fused(a, b, c); }
inline Vector larger(Vector a, Vector b) { return _mm512_maskz_max_ps(every_lane, a, b); }
inline Vector smaller(Vector a, Vector b) { return _mm512_maskz_min_ps(every_lane, a, b); }
inline Vector sqrt(Vector x) { return _mm512_maskz_sqrt_ps(every_lane, x); }
inline bool any(Integers condition) { return _mm512_movepi32_mask(__m512i(condition)) != 0; }

inline __mmask16 mask_of_first(int count) { return __mmask16((1 << count) - 1); }

inline Vector load_first(const char *from, int count) {
    return _mm512_maskz_loadu_ps(mask_of_first(count), from);
}

inline void store_first(char *to, Vector vector, int count) {
    _mm512_mask_storeu_ps(to, mask_of_first(count), vector);
}

inline __m256i packed(Bits bits) { return _mm512_maskz_cvtepi32_epi16(every_lane, __m512i(bits)); }
inline Bits unpacked(__m256i shorts) {
    return Bits(_mm512_maskz_cvtepu16_epi32(every_lane, shorts));
}
inline __m256i load_packed(const char *from) { return _mm256_loadu_epi16(from); }

inline __m256i packed_float16(Vector x) {
    return _mm512_maskz_cvtps_ph(every_lane, x, _MM_FROUND_TO_NEAREST_INT);
}

inline Bits load_8_bits(const char *from) {
    return Bits(_mm512_maskz_cvtepu8_epi32(every_lane, _mm_loadu_epi8(from)));
}

inline void store_8_bits(char *to, Bits bits) {
    _mm_storeu_epi8(to, _mm512_maskz_cvtepi32_epi8(every_lane, __m512i(bits)));
}

inline Bits load_16_bits(const char *from) { return unpacked(load_packed(from)); }
inline void store_16_bits(char *to, Bits bits) { _mm256_storeu_epi16(to, packed(bits)); }

constexpr bool masks_narrow_lanes = true;

inline Bits load_first_8_bits(const char *from, int count) {
    const __m128i bytes = _mm_maskz_loadu_epi8(mask_of_first(count), from);
    return Bits(_mm512_maskz_cvtepu8_epi32(every_lane, bytes));
}

inline Bits load_first_16_bits(const char *from, int count) {
    return unpacked(_mm256_maskz_loadu_epi16(mask_of_first(count), from));
}

inline void store_first_16_bits(char *to, Bits bits, int count) {
    _mm256_mask_storeu_epi16(to, mask_of_first(count), packed(bits));
}

inline Vector from_float16(Bits half) { return _mm512_maskz_cvtph_ps(every_lane, packed(half)); }
inline Bits to_float16(Vector x) { return unpacked(packed_float16(x)); }

inline Vector load_float16(const char *from) {
    return _mm512_maskz_cvtph_ps(every_lane, load_packed(from));
}

inline void store_float16(char *to, Vector x) { _mm256_storeu_epi16(to, packed_float16(x)); }

inline Bits byte_products(Bits unsigned_bytes, Bits signed_bytes) {
    const __m512i pairs = _mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes));
    return Bits(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

// Only for a processor with AVX512-VNNI, and with AVX512-BF16. Intrinsics would need a build each.
inline Bits add_byte_dots(Bits sums, Bits unsigned_bytes, Bits signed_bytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sums;
}

inline Vector add_bfloat16_dots(Vector sums, Bits a, Bits b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

} // namespace primcache::PC_ISA
