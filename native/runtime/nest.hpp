// The sizes and strides of one call, for the kernels that take them at run time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/failure.hpp"

namespace primcache {

// A tensor's sizes and strides, in elements. It owns neither.
struct Shape {
    int rank = -1; // of an operand that is no tensor
    const int64_t *sizes = nullptr;
    const int64_t *strides = nullptr;

    bool is_tensor() const { return rank >= 0; }

    int64_t elements() const {
        int64_t count = 1;
        for (int dim = 0; dim < rank; ++dim) count *= sizes[dim];
        return count;
    }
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
    // For a kernel that goes by each tensor's own shape: where each slot's words start, and then
    // those, which are its rank, sizes and strides. A dimension of size 1 has stride 0.
    std::vector<int64_t> shapes;

    Shape shape(int slot) const {
        const int64_t *const words = shapes.data() + shapes[slot];
        return {int(words[0]), words + 1, words + 1 + std::max<int64_t>(words[0], 0)};
    }

    int64_t elements() const {
        int64_t count = 1;
        for (int loop = 0; loop < rank; ++loop) count *= sizes[loop];
        return count;
    }
};

// `shapes` are by slot, and broadcast to the result's. `order` has the result's dimensions from
// outermost to innermost, and `axis` is one of them, or -1.
Nest nest_of(const Shape *shapes, const int *order, int axis);

// One loop over the result's elements, and the shapes themselves, which need not broadcast.
Nest nest_with_shapes(const Shape *shapes);

} // namespace primcache
