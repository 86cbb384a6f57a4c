#include "kernels/formats/tiles.hpp"

namespace primcache::PC_ISA {
namespace {

template <pc_dtype dtype> void gather_by_rows(Tile from, Tile to, Extent extent) {
    with_reader<dtype>(from.stride, [&](auto read_any) {
        fill(to, extent, [&](int64_t row, int64_t column, int count) {
            return read_any(from.at(row, column), count);
        });
    });
}

// For a tile whose columns are contiguous, and whose sides are multiples of `lanes`.
template <pc_dtype dtype> void gather_by_squares(Tile from, Tile to, Extent extent) {
    for (int64_t column = 0; column < extent.columns; column += lanes)
        for (int64_t row = 0; row < extent.rows; row += lanes) {
            Vector square[lanes];
            for (int i = 0; i < lanes; ++i)
                square[i] = Format<dtype>::read(from.at(row, column + i));
            transpose(square);
            for (int i = 0; i < lanes; ++i) store(to.at(row + i, column), square[i]);
        }
}

} // namespace

[[gnu::flatten]] void gather(Tile from, Tile to, Extent extent) {
    with_constant(from.dtype, [&](auto dtype) {
        int64_t row = 0;
        if (from.pitch == bytes_of(dtype) && from.stride > from.pitch && extent.rows >= lanes) {
            const Extent squares{extent.rows / lanes * lanes, extent.columns / lanes * lanes};
            gather_by_squares<dtype>(from, to, squares);
            row = squares.rows;
            if (const int64_t done = squares.columns; done < extent.columns)
                gather_by_rows<dtype>(from.corner(0, done), to.corner(0, done),
                                      {row, extent.columns - done});
        }
        if (row < extent.rows)
            gather_by_rows<dtype>(from.corner(row, 0), to.corner(row, 0),
                                  {extent.rows - row, extent.columns});
    });
}

[[gnu::flatten]] void scatter(Tile from, Tile to, Extent extent) {
    with_constant(to.dtype, [&](auto dtype) {
        const bool is_adjacent = to.has_rows_of(dtype);
        for_each_vector(extent, [&](int64_t row, int64_t column, int count) {
            const Vector x = read(from, row, column, count);
            if (is_adjacent)
                write_adjacent<dtype>(to.at(row, column), x, count);
            else
                write_strided<dtype>(to.at(row, column), to.stride, x, count);
        });
    });
}

} // namespace primcache::PC_ISA
