// Rows on their way into an int8 product, and its sums on their way out.
#pragma once

#include "kernels/finish.hpp"
#include "kernels/matrix.hpp"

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

// Multiplies a patch's sums by the scales of their rows and columns. `scales` starts with the
// patch's first row.
void scale_back(const Patch &patch, const char *scales, const Matrix &matrix, const char *tail);

} // namespace primcache::PC_ISA
