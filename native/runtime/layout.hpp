// Where a tensor's elements lie, and the views that torch would take of it.
#pragma once

#include <optional>

#include "runtime/nest.hpp"

namespace primcache {

// A `Shape` that owns its numbers. All are in elements.
struct Layout {
    static constexpr int most_dims = Nest::most_loops;

    int rank = -1;
    int64_t sizes[most_dims], strides[most_dims];
    int64_t offset = 0;

    Shape shape() const { return {rank, sizes, strides}; }
    int64_t elements() const { return shape().elements(); }
    bool is_contiguous() const;

    // Sets the strides of a new tensor. `order` has its dimensions from outermost to innermost.
    void make_dense(const int64_t *order);
    void make_contiguous();

    // The same elements in the same order under the sizes of `wanted`, unless that takes a copy.
    std::optional<Layout> viewed_as(Layout wanted) const;

    // Dimension d of the view walks along `dims[d]`, or along none for -1, in steps of `steps[d]`.
    // `starts` has the first index in each dimension of this one. Nothing if it would reach out.
    std::optional<Layout> arranged_as(Layout wanted, const int64_t *dims, const int64_t *steps,
                                      const int64_t *starts) const;
};

} // namespace primcache
