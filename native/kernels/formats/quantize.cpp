#include "kernels/formats/quantize.hpp"

#include <cmath>

#include "kernels/formats/rotation.hpp"

namespace primcache::PC_ISA {

Scale quantize_row(const char *from, pc_dtype dtype, int64_t inner, float *spare, char *to) {
    const int64_t length = rotated_size(inner);
    const auto [low, high, exponent] = rotate_row(from, dtype, inner, spare);
    if (!(high > low)) {
        std::fill_n(to, length, 0);
        return {high, 0, 0};
    }
    // Rounding may move each end of the range half a step outwards, which makes 255 steps.
    const float factor = (high - low) / 254, inverse = 1 / factor;
    const Bits zero = nearest_integers(splat(-low * inverse));
#pragma GCC unroll 4
    for (int64_t at = 0; at < length; at += lanes)
        store_8_bits(to + at, nearest_integers(load(spare + at) * inverse) + zero);
    return {factor, int16_t(exponent), int16_t(zero[0])};
}

void apply_exponents(const Patch &patch, const char *scales, const char *exponents) {
    const auto [rows, columns] = patch.extent;
    Integers extremes = {};
    for (int64_t column = 0; column < columns; column += lanes)
        extremes |= load<Integers>(exponents + 4 * column);
    const bool has_extreme_column = any(extremes != 0);

    for (int64_t row = 0; row < rows; ++row) {
        const int exponent = load<Scale>(scales + row * sizeof(Scale)).exponent;
        if (exponent == 0 && !has_extreme_column) continue;
        float *const to = reinterpret_cast<float *>(patch.sums.row(row));
        for (int64_t column = 0; column < columns; ++column)
            to[column] = std::ldexp(to[column], exponent + load<int32_t>(exponents + 4 * column));
    }
}

} // namespace primcache::PC_ISA
