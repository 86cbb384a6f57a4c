#include "runtime/nest.hpp"

namespace primcache {
namespace {

// The stride of a tensor along one of the result's dimensions, to which it is broadcast.
int64_t stride_along(const Shape &shape, const Shape &result, int dim) {
    const int own = dim - (result.rank - shape.rank);
    return own < 0 || !shape.is_tensor() || shape.sizes[own] == 1 ? 0 : shape.strides[own];
}

} // namespace

Nest nest_of(const Shape *shapes, const int *order, int axis) {
    const Shape &result = shapes[PC_RESULT];
    Nest nest{};
    for (int position = 0; position < result.rank; ++position) {
        const int dim = order[position];
        const int64_t size = result.sizes[dim];
        if (size == 1 && dim != axis) continue;
        const int last = nest.rank - 1;
        bool merges = last >= 0 && last != nest.axis && dim != axis;
        for (int slot = 0; merges && slot <= PC_RESULT; ++slot)
            merges = nest.strides[slot][last] == stride_along(shapes[slot], result, dim) * size;
        const int loop = merges ? last : nest.rank++;
        nest.sizes[loop] = merges ? nest.sizes[loop] * size : size;
        for (int slot = 0; slot <= PC_RESULT; ++slot)
            nest.strides[slot][loop] = stride_along(shapes[slot], result, dim);
        if (dim == axis) nest.axis = loop;
    }
    if (nest.rank == 0) {
        nest.rank = nest.sizes[0] = 1;
        nest.axis = axis < 0 ? -1 : 0;
    }
    return nest;
}

Nest nest_with_shapes(const Shape *shapes) {
    Nest nest{};
    nest.rank = 1;
    nest.sizes[0] = shapes[PC_RESULT].elements();
    std::vector<int64_t> &words = nest.shapes;
    words.reserve(64);
    words.resize(PC_RESULT + 1);
    for (int slot = 0; slot <= PC_RESULT; ++slot) {
        const auto [rank, sizes, strides] = shapes[slot];
        words[slot] = words.size();
        words.push_back(rank);
        for (int dim = 0; dim < rank; ++dim) words.push_back(sizes[dim]);
        for (int dim = 0; dim < rank; ++dim) words.push_back(sizes[dim] == 1 ? 0 : strides[dim]);
    }
    return nest;
}

} // namespace primcache
