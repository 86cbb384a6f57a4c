// Rows times a packed matrix of a floating type or int8.
#pragma once

#include "kernels/images/windows.hpp"
#include "runtime/step.hpp"

namespace primcache::PC_ISA {

// The left side of one call's product, which is in slot 0.
struct Rows {
    int64_t count;
    pc_dtype dtype;
    // If there are any, each gives a row. Otherwise rows are dense.
    const Windows *windows = nullptr;
    // The positions in an image, for a source or a result that has its channels first.
    int64_t source_plane = 0, result_plane = 0;
};

class Multiplier {
  public:
    static std::unique_ptr<Multiplier> of(const pc_product &spec);
    virtual ~Multiplier() = default;

    // What the images under any windows must be.
    virtual pc_dtype window_dtype() const = 0;
    virtual Needs needs(const Frame &frame, const Rows &rows) const = 0;
    virtual void run(const Frame &frame, const Rows &rows, Team &team) const = 0;
};

} // namespace primcache::PC_ISA
