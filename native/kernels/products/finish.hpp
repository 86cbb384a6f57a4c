// The end of a product: bias, residual, activation and rounding, on sums that are still in the
// cache.
#pragma once

#include <functional>

#include "kernels/formats/tiles.hpp"
#include "runtime/step.hpp"

namespace primcache::PC_ISA {

// A rectangle of a product's result, and float32 rows that hold its sums. The rows are padded to
// whole vectors.
struct Patch {
    int64_t row;
    int64_t column;
    Extent extent;
    Tile sums;
};

class Finish {
  public:
    Finish(const pc_finish &spec, int64_t columns);

    // Writes the patch's part of the result, and spoils its sums.
    void operator()(const Frame &frame, const Patch &patch) const;

    // Starts to fetch the memory that finishing the patch will touch.
    void prefetch(const Frame &frame, const Patch &patch) const;

    int64_t row_bytes() const { return columns_ * bytes_of(spec_.dtype); }

  private:
    using Activation = std::function<void(const Tile &from, const Tile &to, Extent)>;

    pc_finish spec_;
    int64_t columns_;
    Activation activate_; // may be empty
};

} // namespace primcache::PC_ISA
