// The rows that a norm reduces: the call's axis and all later dimensions, which have no gaps.
#pragma once

#include "kernels/formats/elements.hpp"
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

    // Has the team call body(begin, end) for runs of rows that cover those which the call keeps.
    template <typename Body>
    void for_each_run(const Frame &frame, int threads, pc_dtype result_dtype, Team &team,
                      Body body) const {
        const Kept *const kept = frame.kept;
        team.for_each_range(kept ? kept->rows.size() : count, threads,
                            [&](int64_t at, int64_t end) {
                                while (at < end) {
                                    int64_t rows = kept ? 1 : end - at;
                                    const int64_t first = kept ? kept->rows[at] : at;
                                    while (at + rows < end && kept->rows[at + rows] == first + rows)
                                        ++rows;
                                    body(first, first + rows);
                                    at += rows;
                                }
                            });
        if (kept)
            kept->fill_skipped(frame.slots[PC_RESULT], length * bytes_of(result_dtype), threads,
                               team);
    }

    const Nest &nest;
    int64_t count = 1, length = 1;
};

} // namespace primcache::PC_ISA
