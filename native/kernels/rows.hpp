// The rows that a norm reduces: the call's axis and all later dimensions, which have no gaps.
#pragma once

#include "kernels/elements.hpp"
#include "runtime/step.hpp"

namespace primcache::PC_ISA {

struct NormRows {
    explicit NormRows(const Nest &nest) : nest(nest) {
        for (int loop = 0; loop < nest.rank; ++loop)
            (loop < nest.axis ? count : length) *= nest.sizes[loop];
    }

    const char *at(const Frame &frame, pc_operand operand, int64_t row) const {
        const int64_t *strides = nest.strides[operand.slot];
        int64_t offset = 0;
        for (int loop = nest.axis - 1; loop > 0; --loop) {
            offset += row % nest.sizes[loop] * strides[loop];
            row /= nest.sizes[loop];
        }
        offset += row * strides[0];
        return frame.slots[operand.slot] + offset * bytes_of(operand.dtype);
    }

    const Nest &nest;
    int64_t count = 1, length = 1;
};

} // namespace primcache::PC_ISA
