// A tile is a rectangle of a tensor's elements. Kernels compute on tiles whose rows are contiguous,
// and any other goes through a copy.
#pragma once

#include "kernels/elements.hpp"

namespace primcache::PC_ISA {

struct Extent {
    int64_t rows;
    int64_t columns;
};

struct Tile {
    char *data;
    int64_t pitch;  // bytes from one row to the next
    int64_t stride; // bytes from one column to the next
    pc_dtype dtype;

    char *row(int64_t index) const { return data + index * pitch; }
    char *at(int64_t row, int64_t column) const { return data + row * pitch + column * stride; }
    Tile corner(int64_t row, int64_t column) const {
        return {at(row, column), pitch, stride, dtype};
    }
    bool has_rows_of(pc_dtype wanted) const { return dtype == wanted && stride == bytes_of(dtype); }
};

// Float32 rows that follow one another without gaps.
inline Tile dense_tile(void *memory, Extent extent) {
    return {static_cast<char *>(memory), 4 * extent.columns, 4, PC_FLOAT32};
}

// Calls body(row, column, count) for each vector of each row.
template <typename Body> void for_each_vector(Extent extent, Body body) {
    if (extent.columns < lanes) {
        const int count = int(extent.columns & (lanes - 1));
        for (int64_t row = 0; row < extent.rows; ++row) body(row, int64_t{0}, count);
        return;
    }
    for (int64_t row = 0; row < extent.rows; ++row)
        for_each_vector(extent.columns,
                        [&](int64_t column, int count) { body(row, column, count); });
}

// These two are for a tile with float32 rows.
inline Vector read(const Tile &tile, int64_t row, int64_t column, int count) {
    return read_adjacent(tile.row(row) + 4 * column, count);
}

inline void write(const Tile &tile, int64_t row, int64_t column, Vector x, int count) {
    write_adjacent(tile.row(row) + 4 * column, x, count);
}

// Sets the float32 rows of `to` to value(row, column, count).
template <typename Value> void fill(const Tile &to, Extent extent, Value value) {
    for_each_vector(extent, [&](int64_t row, int64_t column, int count) {
        write(to, row, column, value(row, column, count), count);
    });
}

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

// Copies any floating tile to one with float32 rows.
[[gnu::flatten, gnu::noinline]] inline void gather(Tile from, Tile to, Extent extent) {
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

// Copies a tile with float32 rows to any floating one.
[[gnu::flatten, gnu::noinline]] inline void scatter(Tile from, Tile to, Extent extent) {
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
