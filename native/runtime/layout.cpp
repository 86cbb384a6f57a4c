#include "runtime/layout.hpp"

#include <numeric>

namespace primcache {

bool Layout::is_contiguous() const {
    int64_t step = 1;
    for (int dim = rank - 1; dim >= 0; step *= sizes[dim--])
        if (sizes[dim] != 1 && strides[dim] != step) return elements() == 0;
    return true;
}

void Layout::make_dense(const int64_t *order) {
    int64_t step = 1;
    for (int position = rank - 1; position >= 0; --position) {
        strides[order[position]] = step;
        step *= std::max<int64_t>(sizes[order[position]], 1);
    }
}

void Layout::make_contiguous() {
    int64_t order[most_dims];
    std::iota(order, order + rank, 0);
    make_dense(order);
}

// From the innermost dimension out, each new one takes its share of the run of evenly spaced
// elements that it falls in. One that would span two runs needs a copy.
std::optional<Layout> Layout::viewed_as(Layout wanted) const {
    if (wanted.elements() != elements()) return std::nullopt;
    wanted.offset = offset;
    wanted.make_contiguous();
    if (elements() == 0) return wanted;
    int next = rank - 1;
    int64_t step = 1, left = 1;
    for (int dim = wanted.rank - 1; dim >= 0; --dim) {
        const int64_t size = wanted.sizes[dim];
        for (; left % size != 0 && next >= 0; left *= sizes[next--]) {
            if (sizes[next] == 1) continue;
            if (left == 1) step = strides[next];
            if (strides[next] != step * left) return std::nullopt;
        }
        wanted.strides[dim] = step;
        step *= size;
        left /= size;
    }
    return wanted;
}

std::optional<Layout> Layout::arranged_as(Layout wanted, const int64_t *dims, const int64_t *steps,
                                          const int64_t *starts) const {
    const bool is_empty = wanted.elements() == 0;
    wanted.offset = offset;
    for (int dim = 0; dim < rank && !is_empty; ++dim) {
        if (starts[dim] < 0 || starts[dim] >= sizes[dim]) return std::nullopt;
        wanted.offset += starts[dim] * strides[dim];
    }
    int64_t inner = 1;
    for (int dim = wanted.rank - 1; dim >= 0; --dim) {
        const int64_t along = dims[dim], size = wanted.sizes[dim];
        int64_t &stride = wanted.strides[dim];
        if (along < 0 || (sizes[along] == 1 && size != 1)) {
            stride = size == 1 ? inner : 0;
        } else {
            if (!is_empty && starts[along] + (size - 1) * steps[dim] >= sizes[along])
                return std::nullopt;
            stride = strides[along] * steps[dim];
        }
        inner = stride * size;
    }
    return wanted;
}

} // namespace primcache
