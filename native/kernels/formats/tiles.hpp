// A tile is a rectangle of a tensor's elements. Kernels compute on tiles whose rows are contiguous,
// and any other goes through a copy.
#pragma once

#include "kernels/formats/elements.hpp"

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

// Rows of `columns` elements of any floating dtype that follow one another without gaps.
inline Tile dense_rows(char *data, pc_dtype dtype, int64_t columns) {
    return {data, columns * bytes_of(dtype), bytes_of(dtype), dtype};
}

// Calls body(row, column, count) for each vector of each row.
template <typename Body> void for_each_vector(Extent extent, Body body) {
    if (extent.columns == 0) return;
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

// These two go forwards through adjacent elements, so `to` may overlap what has been read.

// Copies any floating tile to one with float32 rows.
void gather(Tile from, Tile to, Extent extent);

// Copies a tile with float32 rows to any floating one.
void scatter(Tile from, Tile to, Extent extent);

} // namespace primcache::PC_ISA
