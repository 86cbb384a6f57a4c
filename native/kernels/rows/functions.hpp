// The functions of one operand, by name.
#pragma once

#include <string>
#include <string_view>

#include "kernels/rows/activations.hpp"
#include "runtime/failure.hpp"

namespace primcache::PC_ISA {

// The one function that needn't convert 16-bit elements, which would be nearly all of its work.
struct Abs {
    Vector operator()(Vector x) const { return abs(x); }
    static Vector of_16_bit(Bits pairs) { return from_bits(pairs & 0x7fff7fff); }
};

template <size_t size> std::string_view name_in(const char (&field)[size]) {
    return {field, strnlen(field, size)};
}

// Gives cheap(function) if its time goes to moving elements, and costly(function) otherwise.
template <typename Cheap, typename Costly>
auto with_function(std::string_view name, const float (&parameters)[2], Cheap cheap,
                   Costly costly) {
    const float p = parameters[0], q = parameters[1];
    if (name == "abs") return cheap(Abs());
    if (name == "sqrt") return cheap([](Vector x) { return sqrt(x); });
    if (name == "relu") return cheap([](Vector x) { return relu(x); });
    if (name == "clip") return cheap([=](Vector x) { return clip(x, p, q); });
    if (name == "leaky_relu") return cheap([=](Vector x) { return leaky_relu(x, p); });
    if (name == "hardsigmoid") return cheap([](Vector x) { return hardsigmoid(x); });
    if (name == "hardswish") return cheap([](Vector x) { return hardswish(x); });

    if (name == "elu") return costly([=](Vector x) { return elu(x, p); });
    if (name == "gelu") return costly([](Vector x) { return gelu(x); });
    if (name == "gelu_tanh") return costly([](Vector x) { return gelu_tanh(x); });
    if (name == "silu") return costly([](Vector x) { return silu(x); });
    if (name == "mish") return costly([](Vector x) { return mish(x); });
    if (name == "sigmoid") return costly([](Vector x) { return sigmoid(x); });
    if (name == "tanh") return costly([](Vector x) { return tanh(x); });
    if (name == "softplus") return costly([=](Vector x) { return softplus(x, p, q); });
    if (name == "exp") return costly([](Vector x) { return exp(x); });
    if (name == "log") return costly([](Vector x) { return log(x); });

    throw Failure(PC_FAILED, "expected a pointwise function, got '" + std::string(name) + "'");
}

} // namespace primcache::PC_ISA
