#include "kernels/images/images.hpp"

namespace primcache::PC_ISA {
namespace {

// Of a tile that is copied at once. Both sides use whole cache lines, and stay in the first cache.
constexpr int64_t tile_side = 64;

Tile transposed(const Tile &tile) { return {tile.data, tile.stride, tile.pitch, tile.dtype}; }

} // namespace

void copy_tile(Tile from, Tile to, Extent extent) {
    if (to.stride != bytes_of(to.dtype) && to.pitch == bytes_of(to.dtype))
        return copy_tile(transposed(from), transposed(to), {extent.columns, extent.rows});
    if (to.has_rows_of(PC_FLOAT32)) return gather(from, to, extent);
    alignas(64) float floats[tile_side * tile_side];
    for (int64_t row = 0; row < extent.rows; row += tile_side)
        for (int64_t column = 0; column < extent.columns; column += tile_side) {
            const Extent part{std::min(tile_side, extent.rows - row),
                              std::min(tile_side, extent.columns - column)};
            gather(from.corner(row, column), dense_tile(floats, part), part);
            scatter(dense_tile(floats, part), to.corner(row, column), part);
        }
}

Images::Images(const Shape &shape, int rank, pc_dtype dtype) : dtype(dtype) {
    const int channel_dim = shape.rank - rank - 1;
    if (channel_dim > 0) count = shape.sizes[0], image_stride = shape.strides[0];
    channels = shape.sizes[channel_dim];
    channel_stride = shape.strides[channel_dim];
    std::copy_n(shape.sizes + channel_dim + 1, rank, sizes + 3 - rank);
    std::copy_n(shape.strides + channel_dim + 1, rank, strides + 3 - rank);
}

Images Images::channels_last(pc_dtype wanted, int64_t gap) const {
    Images dense = *this;
    dense.dtype = wanted;
    dense.channel_stride = 1;
    dense.image_stride = channels + gap;
    for (int dim = 2; dim >= 0; --dim) {
        dense.strides[dim] = dense.image_stride;
        dense.image_stride *= sizes[dim];
    }
    return dense;
}

Images Images::channels_first() const {
    Images dense = channels_last(dtype);
    dense.channel_stride = positions();
    for (int64_t &stride : dense.strides) stride /= channels;
    return dense;
}

bool Images::lies_like(const Images &other) const {
    for (int dim = 0; dim < 3; ++dim)
        if (sizes[dim] != 1 && strides[dim] != other.strides[dim]) return false;
    return dtype == other.dtype && (count == 1 || image_stride == other.image_stride) &&
           (channels == 1 || channel_stride == other.channel_stride);
}

int64_t Images::gap() const {
    int64_t pitch = image_stride;
    for (int dim = 0; dim < 3; ++dim) pitch = sizes[dim] > 1 ? strides[dim] : pitch;
    const int64_t gap = pitch - channels;
    return gap > 0 && lies_like(channels_last(dtype, gap)) ? gap : 0;
}

void copy_images(char *from, const Images &source, char *to, const Images &result, int threads,
                 Team &team) {
    // A line is as many of the inner positions as lie evenly spaced on both sides.
    int inner = 2, outer = 2;
    int64_t length = 1;
    for (; outer >= 0; length *= source.sizes[outer--]) {
        const auto goes_on = [&](const Images &each) {
            return each.strides[outer] == length * each.strides[inner];
        };
        if (length == 1) inner = outer;
        if (source.sizes[outer] != 1 && !(goes_on(source) && goes_on(result))) break;
    }
    const int64_t lines = source.count * source.positions() / length;
    const int64_t along = pieces(length, tile_side);
    team.for_each_range(lines * along, threads, [&](int64_t piece, int64_t end) {
        for (; piece < end; ++piece) {
            const int64_t first = piece % along * tile_side;
            const auto tile = [&](char *data, const Images &images) {
                int64_t line = piece / along, offset = first * images.strides[inner];
                for (int dim = outer; dim >= 0; line /= images.sizes[dim--])
                    offset += line % images.sizes[dim] * images.strides[dim];
                const int64_t bytes = bytes_of(images.dtype);
                return Tile{data + (offset + line * images.image_stride) * bytes,
                            images.strides[inner] * bytes, images.channel_stride * bytes,
                            images.dtype};
            };
            const Tile read = tile(from, source), written = tile(to, result);
            for (int64_t channel = 0; channel < source.channels; channel += tile_side)
                copy_tile(read.corner(0, channel), written.corner(0, channel),
                          {std::min(tile_side, length - first),
                           std::min(tile_side, source.channels - channel)});
        }
    });
}

} // namespace primcache::PC_ISA
