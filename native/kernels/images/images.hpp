// A batch of images at any strides, and its way into and out of the channels-last layout in which
// kernels compute.
#pragma once

#include "kernels/formats/tiles.hpp"
#include "runtime/step.hpp"

namespace primcache::PC_ISA {

// Strides are in elements. The arrays have depth, height and width, of which an image of a lower
// rank lacks the first.
struct Images {
    // `shape` has `rank` spatial dimensions, after its channels and any batch.
    Images(const Shape &shape, int rank, pc_dtype dtype);

    int64_t positions() const { return sizes[0] * sizes[1] * sizes[2]; }
    int64_t bytes() const {
        return rounded_up(count * positions() * channels * bytes_of(dtype), 64);
    }

    // The same sizes, channels-last, and dense but for `gap` elements after each position.
    Images channels_last(pc_dtype dtype, int64_t gap = 0) const;
    Images channels_first() const;
    bool lies_like(const Images &other) const;
    // That of a range of a wider image's channels, where they are last. Otherwise 0.
    int64_t gap() const;

    pc_dtype dtype;
    int64_t count = 1, channels, sizes[3] = {1, 1, 1};
    int64_t image_stride = 0, channel_stride, strides[3] = {};
};

// Copies between any two floating tiles.
void copy_tile(Tile from, Tile to, Extent extent);

// For `rows` positions from `first` on, counted across dense images that have their channels first.
// Calls body(tile, done, rows) for those in each image, as a tile of positions by channels.
template <typename Body>
void for_each_image(char *images, pc_dtype dtype, int64_t channels, int64_t plane, int64_t first,
                    int64_t rows, Body body) {
    const int64_t bytes = bytes_of(dtype);
    for (int64_t done = 0, count; done < rows; done += count) {
        const int64_t image = (first + done) / plane, position = (first + done) % plane;
        count = std::min(rows - done, plane - position);
        char *const data = images + (image * channels * plane + position) * bytes;
        body(Tile{data, bytes, plane * bytes, dtype}, done, count);
    }
}

// Copies between two layouts of the same sizes.
void copy_images(char *from, const Images &source, char *to, const Images &result, int threads,
                 Team &team);

} // namespace primcache::PC_ISA
