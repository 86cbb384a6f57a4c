// Rows on their way into an int8 product, and its sums on their way out.
#pragma once

#include "kernels/formats/matrix.hpp"
#include "kernels/products/finish.hpp"

namespace primcache::PC_ISA {

// A byte of a row stands for (byte - zero) * factor * 2^exponent. A column's bytes are signed, and
// have no `zero`. The factor is NaN if the row or column was not finite.
struct Scale {
    float factor;
    int16_t exponent;
    int16_t zero;
};
static_assert(sizeof(Scale) == 8);

// Writes rotated_size(inner) bytes, and needs as many floats of `spare` memory.
Scale quantize_row(const char *from, pc_dtype dtype, int64_t inner, float *spare, char *to);

// A row's exact sums with a vector of columns, but for the exponents of their scales. The bytes of
// those columns add up to `totals`.
inline Vector scaled_back(Bits sums, Scale row, Bits totals, Vector factors) {
    return to_float(Integers(sums - uint32_t(row.zero) * totals)) * (factors * row.factor);
}

// Supplies those exponents, which are seldom other than 0. Both arrays start at the patch's corner.
void apply_exponents(const Patch &patch, const char *scales, const char *exponents);

} // namespace primcache::PC_ISA
