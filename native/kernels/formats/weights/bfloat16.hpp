// A column's weights for two inputs share 32 bits. A shift or a mask widens either, and the
// dot-product instruction takes them as they are.
#pragma once

#include "kernels/formats/weights/halves.hpp"

namespace primcache::PC_ISA {

template <> struct WeightTraits<PC_BFLOAT16> : HalfWeights<PC_BFLOAT16> {
    static constexpr int64_t offset(int64_t column, int64_t input) {
        return input / 2 * line_bytes + 4 * column + input % 2 * 2;
    }
    static Vector read(const char *line, int input, int vector) {
        const Pair pair = read_pair<PC_BFLOAT16>(line + offset(vector * lanes, 0));
        return input == 0 ? pair.first : pair.second;
    }
};

} // namespace primcache::PC_ISA
