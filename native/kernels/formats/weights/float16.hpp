// Each half of a line is for one input, since float16 is widened from adjacent elements.
#pragma once

#include "kernels/formats/weights/halves.hpp"

namespace primcache::PC_ISA {

template <> struct WeightTraits<PC_FLOAT16> : HalfWeights<PC_FLOAT16> {
    static constexpr int64_t offset(int64_t column, int64_t input) {
        return input * (line_bytes / 2) + 2 * column;
    }
    static Vector read(const char *line, int input, int vector) {
        return load_float16(line + offset(vector * lanes, input));
    }
};

} // namespace primcache::PC_ISA
