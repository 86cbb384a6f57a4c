// A convolution as a product: each row is what one position's window covers.
#pragma once

#include <algorithm>
#include <cstring>

#include "python/primcache.h"

namespace primcache::PC_ISA {

// Writes a row by the window's rows, its columns and the channels, with 0 for the padding.
inline void copy_window(const pc_windows &windows, const float *images, int64_t row, float *to) {
    const int64_t channels = windows.channels, height = windows.source[0],
                  width = windows.source[1];
    const int64_t across = windows.result[1], down = windows.result[0], taps = windows.window[1];
    const int64_t top = row / across % down * windows.strides[0] - windows.pad_before[0];
    const int64_t left = row % across * windows.strides[1] - windows.pad_before[1];
    images += row / across / down * height * width * channels;
    const bool is_one_piece = windows.dilations[1] == 1 && left >= 0 && left + taps <= width;
    const int64_t at_once = is_one_piece ? taps : 1, count = at_once * channels;
    for (int64_t line = 0; line < windows.window[0]; ++line)
        for (int64_t tap = 0; tap < taps; tap += at_once, to += count) {
            const int64_t y = top + line * windows.dilations[0];
            const int64_t x = left + tap * windows.dilations[1];
            if (y >= 0 && y < height && x >= 0 && x < width)
                std::memcpy(to, images + (y * width + x) * channels, 4 * count);
            else
                std::fill_n(to, count, 0.f);
        }
}

} // namespace primcache::PC_ISA
