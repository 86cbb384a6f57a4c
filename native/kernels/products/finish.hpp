// The end of a product: bias, residual, activation and rounding, on sums that are still in the
// cache.
#pragma once

#include <functional>

#include "kernels/formats/tiles.hpp"
#include "kernels/rows/activations.hpp"
#include "runtime/step.hpp"

namespace primcache::PC_ISA {

// A rectangle of a product's result, and float32 rows that hold its sums. The rows are padded to
// whole vectors.
struct Patch {
    int64_t row;
    int64_t column;
    Extent extent;
    Tile sums;
    int64_t plane = 0; // the positions in an image, if the result has its channels first
};

// As much of a float32 finish as an inner loop can do on sums in registers. The pointers are to one
// row and column, and all but the result may be null.
struct Ending {
    const char *bias, *scale, *residual;
    char *result;
    int64_t residual_pitch, pitch;
    float low, high;

    // Stores sums as they are.
    static Ending into(const Tile &to) {
        return {{}, {}, {}, to.data, 0, to.pitch, -infinity, infinity};
    }

    // Ends the first `rows` sums, which are `count` columns of the rows from `first` on.
    template <int most_rows>
    [[gnu::always_inline]] void write(int64_t first, int rows, int64_t column, int count,
                                      const Vector (&sums)[most_rows]) const {
        const Vector shift = bias ? read_adjacent(bias + 4 * column, count) : splat(-0.f);
        const Vector factor = scale ? read_adjacent(scale + 4 * column, count) : splat(1);
        int64_t from = first * residual_pitch + 4 * column, at = first * pitch + 4 * column;
#pragma GCC unroll 8
        for (int row = 0; row < most_rows; ++row, from += residual_pitch, at += pitch) {
            if (row >= rows) break;
            Vector x = fused(sums[row], factor, shift);
            if (residual) x += read_adjacent(residual + from, count);
            write_adjacent(result + at, clip(x, low, high), count);
        }
    }
};

class Finish {
  public:
    Finish(const pc_finish &spec, int64_t columns);

    // Writes the patch's part of the result, and spoils its sums.
    void operator()(const Frame &frame, const Patch &patch) const;

    // The other way, with the same bits: an inner loop writes through an Ending, and then
    // `after_ending` applies any activation that is no clamp.
    bool can_end_in_registers(const Patch &patch) const {
        return spec_.dtype == PC_FLOAT32 && !patch.plane;
    }
    Ending ending(const Frame &frame, int64_t row, int64_t column) const {
        const Tile residual = corner(frame, spec_.residual, row, column);
        const Tile result = corner(frame, spec_.result, row, column);
        return {corner(frame, spec_.bias, 0, column).data,
                spec_.has_scale ? corner(frame, spec_.bias, 1, column).data : nullptr,
                residual.data,
                result.data,
                residual.pitch,
                result.pitch,
                low_,
                high_};
    }
    void after_ending(const Frame &frame, const Patch &patch) const;

    // Starts to fetch the memory that finishing the patch will touch.
    void prefetch(const Frame &frame, const Patch &patch) const;

    int64_t row_bytes() const { return columns_ * bytes_of(spec_.dtype); }

  private:
    using Activation = std::function<void(const Tile &from, const Tile &to, Extent)>;

    // Without data, for an operand that is absent.
    Tile corner(const Frame &frame, pc_place place, int64_t row, int64_t column) const {
        if (place.slot == PC_ABSENT) return {};
        const int64_t gap = place.slot <= PC_RESULT ? frame.gaps[place.slot] : 0;
        return dense_rows(frame.at(place), spec_.dtype, columns_ + gap).corner(row, column);
    }

    void write_planes(const Frame &frame, const Patch &patch) const;

    pc_finish spec_;
    int64_t columns_;
    float low_ = -infinity, high_ = infinity;
    Activation activate_; // empty for a clamp
};

} // namespace primcache::PC_ISA
