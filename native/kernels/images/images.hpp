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

    // The same sizes, dense and channels-last.
    Images channels_last(pc_dtype dtype) const;
    bool lies_like(const Images &other) const;

    pc_dtype dtype;
    int64_t count = 1, channels, sizes[3] = {1, 1, 1};
    int64_t image_stride = 0, channel_stride, strides[3] = {};
};

// Copies between two layouts of the same sizes.
void copy_images(char *from, const Images &source, char *to, const Images &result, int threads,
                 Team &team);

} // namespace primcache::PC_ISA
