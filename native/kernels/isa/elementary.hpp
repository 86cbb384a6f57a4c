// Exponentials, logarithms and their kin, lane by lane. NaN gives NaN. The polynomials are minimax
// fits, and their stated errors leave out the rounding of their evaluation.
#pragma once

#include "kernels/isa/vectors.hpp"

namespace primcache::PC_ISA {

// The coefficients start with the constant term.
template <typename... Higher> Vector polynomial(Vector x, float constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0)
        return splat(constant);
    else
        return fused(polynomial(x, higher...), x, splat(constant));
}

// x = n ln(2) + remainder, for a whole n and |remainder| <= ln(2) / 2.
struct Reduced {
    Bits exponent; // n + 127 in the low 22 bits, as a two's complement
    Vector remainder;
};

inline Reduced reduce(Vector x) {
    constexpr float log2_e = 1.44269504f;
    // Adding this leaves no bits for a fraction, and so rounds to a whole number.
    constexpr float rounder = 0x1.8p23f + 127;
    // The high part is short enough for an exact product with n.
    constexpr float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    const Vector rounded = fused(x, splat(log2_e), splat(rounder));
    const Vector n = rounded - rounder;
    return {bits_of(rounded), fused(n, splat(-ln2_low), fused(n, splat(-ln2_high), x))};
}

// 2^(exponent - 127), except that 0 gives 0 and 255 infinity. Only the low 9 bits count.
inline Vector power_of_two(Bits exponent) { return from_bits(exponent << 23); }

// e^r for |r| <= ln(2) / 2, with a relative error of 9.2e-8.
inline Vector exp_of_remainder(Vector r) {
    return polynomial(r, 1.f, 0.9999997f, 0.49999148f, 0.16667649f, 0.04189816f, 0.008289625f);
}

inline Vector exp(Vector x) {
    const auto [exponent, remainder] = reduce(smaller(splat(89), larger(splat(-105), x)));
    // Two factors of about 2^(n / 2) reach the subnormals and overflow where one could not.
    const Bits both = exponent + 127, half = both >> 1;
    return exp_of_remainder(remainder) * power_of_two(half) * power_of_two(both - half);
}

// e^x for x <= 89, but 0 below -87.7 and infinity above 88.4. That saves work, and spares very
// negative arguments the slow arithmetic of subnormals.
inline Vector flushed_exp(Vector x) {
    const auto [exponent, remainder] = reduce(larger(splat(-88), x));
    return exp_of_remainder(remainder) * power_of_two(exponent);
}

// e^x - 1 for x <= 88.
inline Vector expm1(Vector x) {
    const auto [exponent, r] = reduce(larger(splat(-88), x));
    // e^r - 1 for |r| <= ln(2) / 2, with a relative error of 1.4e-8.
    const Vector near_zero =
        r * polynomial(r, 1.f, 0.49999997f, 0.16666546f, 0.041667435f, 0.00836626f, 0.0013870654f);
    const Vector scale = power_of_two(exponent);
    return fused(near_zero, scale, scale - 1);
}

// ln(x / 2^shift) for a positive, finite and normal x.
inline Vector log_of_normal(Vector x, Integers shift) {
    constexpr float ln2 = 0.693147181f;
    const Integers n = Integers(bits_of(x) - bits_of(splat(0.707106781f))) >> 23;
    const Vector f = from_bits(bits_of(x) - (Bits(n) << 23)) - 1;
    // ln(1 + f) for sqrt(1/2) <= 1 + f <= sqrt(2), with a relative error of 3e-8.
    const Vector curvature = polynomial(f, -0.4999999f, 0.33333948f, -0.25001785f, 0.19962156f,
                                        -0.16570027f, 0.14916782f, -0.14309913f, 0.08740539f);
    const Vector near_one = fused(f * f, curvature, f);
    return fused(__builtin_convertvector(n - shift, Vector), splat(ln2), near_one);
}

inline Vector log(Vector x) {
    constexpr float least_normal = 0x1p-126f;
    if (!any(~((x >= least_normal) & (x < infinity)))) return log_of_normal(x, Integers{});
    const Integers is_tiny = x < least_normal;
    const Vector ordinary = log_of_normal(is_tiny ? x * 0x1p23f : x, is_tiny & 23);
    const Vector of_nonpositive = x == 0 ? splat(-infinity) : splat(__builtin_nanf(""));
    return x > 0 ? (x < infinity ? ordinary : x) : of_nonpositive;
}

// ln(1 + x) for x >= 0.
inline Vector log1p(Vector x) {
    const Vector sum = 1 + x, lost = x - (sum - 1);
    return sum < infinity ? log_of_normal(sum, Integers{}) + lost / sum : sum;
}

inline Vector tanh(Vector x) {
    x = smaller(splat(9.5f), larger(splat(-9.5f), x));
    const Vector square = x * x;
    // With a relative error of 2.2e-8 up to |x| = 9. From there on it is a little beyond 1.
    const Vector ratio =
        x * polynomial(square, 1.f, 0.13382682f, 0.0034974513f, 2.0635714e-5f, 1.3384141e-8f) /
        polynomial(square, 1.f, 0.46716002f, 0.025884336f, 3.2885067e-4f, 7.790188e-7f);
    return smaller(splat(1), larger(splat(-1), ratio));
}

// The probability that a standard normal variable is below x.
inline Vector normal_cdf(Vector x) {
    const Vector t = 3 / (3 + abs(x));
    // e^(x^2 / 2) erfc(|x| / sqrt(2)) / 2 for |x| <= 13.3, with a relative error of 4.1e-8.
    const Vector ratio =
        t * polynomial(t, 0.13295244f, 0.13361914f, 0.11208779f, 0.12126525f, -0.05666456f,
                       0.22388771f, -0.27572152f, 0.13180244f, -0.023228675f);
    const Vector tail = ratio * flushed_exp(-0.5f * x * x);
    return x < 0 ? tail : 1 - tail;
}

} // namespace primcache::PC_ISA
