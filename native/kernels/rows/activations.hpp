// torch's activations, lane by lane. Each has NaN and infinities where torch's kernel has them,
// which in places decides the order of its operations.
#pragma once

#include "kernels/isa/elementary.hpp"

namespace primcache::PC_ISA {

inline Vector relu(Vector x) { return larger(splat(0), x); }

// The bounds must not be NaN.
inline Vector clip(Vector x, float low, float high) {
    return smaller(splat(high), larger(splat(low), x));
}

inline Vector leaky_relu(Vector x, float slope) { return x > 0 ? x : x * slope; }

inline Vector elu(Vector x, float alpha) { return x > 0 ? x : alpha * expm1(smaller(splat(0), x)); }

inline Vector hardsigmoid(Vector x) { return clip(x + 3, 0, 6) * (1.f / 6); }
inline Vector hardswish(Vector x) { return x * clip(x + 3, 0, 6) * (1.f / 6); }

// x * sigmoid(gate).
inline Vector gated(Vector x, Vector gate) {
    return x / (1 + flushed_exp(smaller(splat(89), -gate)));
}

inline Vector sigmoid(Vector x) { return gated(splat(1), x); }
inline Vector silu(Vector x) { return gated(x, x); }
inline Vector gelu(Vector x) { return x * normal_cdf(x); }

// x (1 + tanh(u)) / 2 is x sigmoid(2 u), which doesn't cancel for negative x.
inline Vector gelu_tanh(Vector x) {
    constexpr float linear = 1.59576912f; // 2 sqrt(2 / pi)
    return gated(x, x * polynomial(x * x, linear, linear * 0.044715f));
}

// tanh(ln(1 + e)) is n / (n + 2) for n = e (e + 2), and rounds to 1 long before x = 20.
inline Vector mish(Vector x) {
    const Vector e = flushed_exp(smaller(splat(20), x)), n = e * (e + 2);
    return x * (n / (n + 2));
}

inline Vector softplus(Vector x, float beta, float threshold) {
    const Vector scaled = x * beta;
    return scaled > threshold ? x : log1p(exp(scaled)) / beta;
}

} // namespace primcache::PC_ISA
