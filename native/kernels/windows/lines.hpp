// Parts of an image's lines as tiles.
#pragma once

#include "kernels/images/images.hpp"

namespace primcache::PC_ISA {

struct Line {
    int64_t image, z, y;
};

// A row is one position of the line, and a column one channel.
inline Tile tile_of(char *data, const Images &images, const Line &line) {
    const int64_t bytes = bytes_of(images.dtype);
    const int64_t offset =
        line.image * images.image_stride + line.z * images.strides[0] + line.y * images.strides[1];
    // A dimension of size 1 has no stride of its own.
    const auto step = [&](int64_t stride, int64_t size) {
        return size == 1 ? bytes : stride * bytes;
    };
    return {data + offset * bytes, step(images.strides[2], images.sizes[2]),
            step(images.channel_stride, images.channels), images.dtype};
}

inline Tile flipped(const Tile &tile) { return {tile.data, tile.stride, tile.pitch, tile.dtype}; }

// Has write(rows) fill float32 rows, which are `to` itself if they can be, and otherwise `spare`.
template <typename Write> void write_through(Tile to, float *spare, Extent extent, Write write) {
    const bool is_direct = to.has_rows_of(PC_FLOAT32);
    const Tile rows = is_direct ? to : dense_tile(spare, extent);
    write(rows);
    if (is_direct) return;
    if (flipped(to).has_rows_of(PC_FLOAT32))
        gather(flipped(rows), flipped(to), {extent.columns, extent.rows});
    else
        scatter(rows, to, extent);
}

} // namespace primcache::PC_ISA
