// The inner loops of pointwise functions. They take their arguments by value, because the compiler
// would have to assume that each store changes an original.
#pragma once

#include "kernels/formats/tiles.hpp"
#include "kernels/rows/functions.hpp"

namespace primcache::PC_ISA {

template <typename Function>
constexpr bool is_binary = std::is_invocable_v<Function, Vector, Vector>;

template <typename Function> Vector call(Function function, Vector a, [[maybe_unused]] Vector b) {
    if constexpr (is_binary<Function>)
        return function(a, b);
    else
        return function(a);
}

// A row of adjacent elements of `dtype`, or else one element of any dtype that repeats.
template <pc_dtype dtype, bool may_repeat> class OperandRow {
  public:
    OperandRow(const Tile &tile, int64_t row)
        : data_(tile.row(row)), repeats_(may_repeat && tile.stride == 0) {
        if (repeats_)
            repeated_ =
                with_constant(tile.dtype, [&](auto own) { return read_repeated<own>(data_); });
    }

    const char *at(int64_t column) const { return data_ + column * bytes_of(dtype); }

    Vector vector(int64_t column, int count) const {
        return repeats_ ? repeated_ : read_adjacent<dtype>(at(column), count);
    }

    Pair pair(int64_t column) const {
        return repeats_ ? Pair{repeated_, repeated_} : read_pair<dtype>(at(column));
    }

  private:
    const char *data_;
    bool repeats_;
    Vector repeated_ = {};
};

// All tiles have rows of `dtype`, except that a binary function's operands may have stride 0.
template <pc_dtype dtype, typename Function>
void map_rows(Function function, Tile first, Tile second, Tile result, Extent extent) {
    for (int64_t row = 0; row < extent.rows; ++row) {
        using Row = OperandRow<dtype, is_binary<Function>>;
        const Row a(first, row), b = is_binary<Function> ? Row(second, row) : a;
        const auto to = [&](int64_t column) { return result.row(row) + column * bytes_of(dtype); };
        int64_t column = 0;
        for (; column + 2 * lanes <= extent.columns; column += 2 * lanes) {
            if constexpr (std::is_same_v<Function, Abs> && dtype != PC_FLOAT32) {
                store(to(column), Abs::of_16_bit(load<Bits>(a.at(column))));
            } else {
                const Pair x = a.pair(column), y = b.pair(column);
                write_pair<dtype>(to(column), {call(function, x.first, y.first),
                                               call(function, x.second, y.second)});
            }
        }
        for (; column < extent.columns; column += lanes) {
            const int count =
                extent.columns - column < lanes ? int(extent.columns - column) : lanes;
            const Vector x = call(function, a.vector(column, count), b.vector(column, count));
            write_adjacent<dtype>(to(column), x, count);
        }
    }
}

// For float32 rows shorter than a vector, which couldn't bear the setup that map_rows has for each.
template <typename Function>
void map_narrow_rows(Function function, Tile first, Tile second, Tile result, Extent extent) {
    const int count = int(extent.columns & (lanes - 1));
    for (int64_t row = 0; row < extent.rows; ++row) {
        const Vector a = read(first, row, 0, count);
        const Vector b = is_binary<Function> ? read(second, row, 0, count) : a;
        write(result, row, 0, call(function, a, b), count);
    }
}

// For two float32 operands of stride 2, where copying both would be slower than a scalar loop.
template <typename Function>
void map_alternate(Function function, Tile first, Tile second, Tile result, Extent extent) {
    fill(result, extent, [&](int64_t row, int64_t column, int count) {
        return function(read_alternate(first.row(row) + 8 * column, count),
                        read_alternate(second.row(row) + 8 * column, count));
    });
}

} // namespace primcache::PC_ISA
