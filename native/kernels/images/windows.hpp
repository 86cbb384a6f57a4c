// A convolution as a product: each row is what one position's window covers.
#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/failure.hpp"

namespace primcache::PC_ISA {

// Over dense, channels-last images. The arrays have depth, height and width.
struct Windows {
    const pc_convolution &filter;
    int64_t position_bytes;
    int64_t source[3], result[3];

    // Writes a row by the window's taps and then the channels, with 0 for the padding.
    void copy(const char *images, int64_t row, char *to) const {
        int64_t corner[3];
        for (int dim = 2; dim >= 0; row /= result[dim--])
            corner[dim] = row % result[dim] * filter.strides[dim] - filter.pad_before[dim];
        images += row * source[0] * source[1] * source[2] * position_bytes;
        const int64_t *const gaps = filter.dilations, taps = filter.window[2];
        const bool is_one_piece = gaps[2] == 1 && corner[2] >= 0 && corner[2] + taps <= source[2];
        const int64_t at_once = is_one_piece ? taps : 1, bytes = at_once * position_bytes;
        for (int64_t layer = 0; layer < filter.window[0]; ++layer)
            for (int64_t line = 0; line < filter.window[1]; ++line) {
                const int64_t z = corner[0] + layer * gaps[0], y = corner[1] + line * gaps[1];
                const bool is_inside = z >= 0 && z < source[0] && y >= 0 && y < source[1];
                for (int64_t tap = 0; tap < taps; tap += at_once, to += bytes) {
                    const int64_t x = corner[2] + tap * gaps[2];
                    if (is_inside && x >= 0 && x < source[2])
                        std::memcpy(to,
                                    images + ((z * source[1] + y) * source[2] + x) * position_bytes,
                                    bytes);
                    else
                        std::memset(to, 0, bytes);
                }
            }
    }
};

} // namespace primcache::PC_ISA
