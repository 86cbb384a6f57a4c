// The sizes and strides of one call, for the kernels that take them at run time.
#pragma once

#include <cstdint>

#include "runtime/failure.hpp"

namespace primcache {

// A tensor's sizes and strides, in elements. It owns neither.
struct Shape {
    int rank = -1; // of an operand that is no tensor
    const int64_t *sizes = nullptr;
    const int64_t *strides = nullptr;

    bool is_tensor() const { return rank >= 0; }
};

// Nested loops over the result, outermost first. No loop has size 1, unless it is the axis or the
// only one, and neighbours are merged wherever every operand allows it.
struct Nest {
    static constexpr int most_loops = 8;

    int rank = 0;
    int axis = -1; // the loop that a reduction runs along, which is merged with no other
    int64_t sizes[most_loops];
    // By slot, in elements: 0 where an operand is broadcast, and all 0 for one that is no tensor.
    int64_t strides[PC_RESULT + 1][most_loops];

    int64_t elements() const {
        int64_t count = 1;
        for (int loop = 0; loop < rank; ++loop) count *= sizes[loop];
        return count;
    }
};

// `shapes` are by slot, and broadcast to the result's. `order` has the result's dimensions from
// outermost to innermost, and `axis` is one of them, or -1.
Nest nest_of(const Shape *shapes, const int *order, int axis);

} // namespace primcache
