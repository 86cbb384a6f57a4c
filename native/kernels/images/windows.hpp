// A convolution as a product: each row is what one position's window covers.
#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/failure.hpp"

namespace primcache::PC_ISA {

// Over channels-last images. The arrays have depth, height and width.
//
// A window is read in place, as a list of segments of adjacent elements: one for each tap, or with
// few channels one for each line of taps.
struct Windows {
    const pc_convolution &filter;
    const char *zeros;      // as many as a line of taps covers
    int64_t channels_bytes; // of one position
    int64_t position_bytes; // from one to the next
    int64_t source[3], result[3], pad_before[3];

    int64_t taps() const { return filter.window[0] * filter.window[1] * filter.window[2]; }
    int64_t group_bytes() const { return channels_bytes / filter.groups; }

    // In a segment.
    int64_t joined_taps() const {
        const bool joins =
            group_bytes() == position_bytes && filter.dilations[2] == 1 && position_bytes < 128;
        return joins ? filter.window[2] : 1;
    }
    int64_t segment_bytes() const { return joined_taps() * group_bytes(); }

    // Of a list, with room for the segments that are partly padding.
    int64_t list_bytes() const {
        return taps() / joined_taps() * sizeof(char *) +
               (joined_taps() > 1 ? taps() * position_bytes : 0);
    }

    // Writes the rows' lists, `pitch` apart. They point to the first group's channels.
    void list(const char *images, int64_t begin, int64_t end, char *to, int64_t pitch) const {
        const int64_t joined = joined_taps(), width = source[2], bytes = position_bytes;
        const int64_t count = taps() / joined, gap = filter.dilations[2], across = filter.window[2];
        const int64_t step = filter.strides[2];
        for_each_run(images, begin, end, [&](const Run &run) {
            int64_t segment = 0;
            for_each_line(run, [&](const char *line) {
                for (int64_t tap = 0; tap < across; tap += joined, ++segment) {
                    char *list = to + (run.row - begin) * pitch;
                    int64_t x = run.x + tap * gap;
                    for (int64_t left = run.length; left > 0; --left, x += step, list += pitch) {
                        const char *from = zeros;
                        if (line && x >= 0 && x + joined <= width) {
                            from = line + x * bytes;
                        } else if (line && x + joined > 0 && x < width) {
                            char *const own = list + count * sizeof from + segment * joined * bytes;
                            copy_taps(line, x, bytes, own);
                            from = own;
                        }
                        std::memcpy(list + segment * sizeof from, &from, sizeof from);
                    }
                }
            });
        });
    }

    // Writes the rows themselves, `pitch` apart. Each has its groups `group_pitch` apart, and they
    // go by tap and then by channel, with 0 for the padding and up to the next.
    void copy(const char *images, int64_t begin, int64_t end, char *to, int64_t pitch,
              int64_t group_pitch) const {
        const int64_t bytes = group_bytes();
        for_each_run(images, begin, end, [&](const Run &run) {
            for (int64_t at = 0; at < run.length; ++at, to += pitch)
                for (int64_t group = 0; group < filter.groups; ++group) {
                    char *next = to + group * group_pitch, *const last = next + group_pitch;
                    for_each_line(run, [&](const char *line) {
                        const int64_t x = run.x + at * filter.strides[2];
                        copy_taps(line ? line + group * bytes : line, x, bytes, next);
                        next += filter.window[2] * bytes;
                    });
                    std::fill(next, last, 0);
                }
        });
    }

    // Rows that follow one another in a line of the result, and the first one's corner.
    struct Run {
        int64_t row, length;
        const char *image;
        int64_t z, y, x;
    };

    template <typename Body>
    void for_each_run(const char *images, int64_t begin, int64_t end, Body body) const {
        for (int64_t row = begin, length; row < end; row += length) {
            int64_t corner[3], rest = row;
            length = std::min(end - row, result[2] - row % result[2]);
            for (int dim = 2; dim >= 0; rest /= result[dim--])
                corner[dim] = rest % result[dim] * filter.strides[dim] - pad_before[dim];
            const char *image = images + rest * source[0] * source[1] * source[2] * position_bytes;
            body(Run{row, length, image, corner[0], corner[1], corner[2]});
        }
    }

    // Calls body with each line of the image that the run's windows cover, or null for padding.
    template <typename Body> void for_each_line(const Run &run, Body body) const {
        for (int64_t layer = 0; layer < filter.window[0]; ++layer)
            for (int64_t line = 0; line < filter.window[1]; ++line) {
                const int64_t z = run.z + layer * filter.dilations[0];
                const int64_t y = run.y + line * filter.dilations[1];
                const bool is_inside = z >= 0 && z < source[0] && y >= 0 && y < source[1];
                body(is_inside ? run.image + (z * source[1] + y) * source[2] * position_bytes
                               : nullptr);
            }
    }

    // `bytes` of each tap along a line, from position `x` on.
    void copy_taps(const char *line, int64_t x, int64_t bytes, char *to) const {
        const int64_t taps = filter.window[2], gap = filter.dilations[2];
        if (line && gap == 1 && bytes == position_bytes && x >= 0 && x + taps <= source[2])
            return void(std::memcpy(to, line + x * bytes, taps * bytes));
        for (int64_t tap = 0; tap < taps; ++tap, x += gap, to += bytes)
            std::memcpy(to, line && x >= 0 && x < source[2] ? line + x * position_bytes : zeros,
                        bytes);
    }
};

} // namespace primcache::PC_ISA
