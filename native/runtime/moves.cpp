// The steps between kernels: they move data to and from a kernel's layout, pad it and mask it.
#include <cstring>
#include <limits>

#include "runtime/step.hpp"
#include "runtime/threads.hpp"

namespace primcache {
namespace {

// Calls body(result offset, source offset) for each cell, of about that many bytes.
template <typename Body> void for_each_cell(const pc_grid &grid, int64_t bytes, Body body) {
    if (bytes == 0) return;
    const int64_t inner = grid.sizes[2], cells = grid.sizes[0] * grid.sizes[1] * inner;
    const int64_t serial_cells = std::max<int64_t>(2, serial_copy_bytes / bytes);
    any_share(cells, serial_cells, [&](int64_t cell, int64_t end) {
        while (cell < end) {
            const int64_t line = cell / inner, i = line / grid.sizes[1], j = line % grid.sizes[1];
            const int64_t to = i * grid.result[0] + j * grid.result[1];
            const int64_t from = i * grid.source[0] + j * grid.source[1];
            for (int64_t k = cell - line * inner; k < inner && cell < end; ++k, ++cell)
                body(to + k * grid.result[2], from + k * grid.source[2]);
        }
        return false;
    });
}

void perform(const pc_copy &copy, const Frame &frame) {
    char *const to = frame.at(copy.result);
    const char *const from = frame.at(copy.source);
    if (copy.grid.sizes[0] * copy.grid.sizes[1] * copy.grid.sizes[2] == 1)
        return copy_bytes(to, from, copy.bytes);
    for_each_cell(copy.grid, copy.bytes,
                  [&](int64_t a, int64_t b) { std::memcpy(to + a, from + b, copy.bytes); });
}

void perform(const pc_indexed_copy &step, Frame &frame) {
    const auto index = [&](int64_t at) {
        int64_t value;
        std::memcpy(&value, frame.at(step.indices) + at * sizeof value, sizeof value);
        return value;
    };
    for (int64_t at = 0; at < step.length; ++at)
        if (index(at) < 0 || index(at) >= step.limit) {
            frame.needs_repair = true;
            return;
        }
    for (int64_t at = 0; at < step.length; ++at) {
        pc_copy copy = step.copy;
        copy.source.offset += at * step.source_step;
        copy.result.offset += index(at) * step.result_step;
        perform(copy, frame);
    }
}

void perform(const pc_fill &fill, const Frame &frame) {
    char *const to = frame.at(fill.result);
    for_each_cell(fill.grid, fill.bytes, [&](int64_t at, int64_t) {
        if (fill.value == 0)
            std::memset(to + at, 0, fill.bytes);
        else
            std::fill_n(reinterpret_cast<float *>(to + at), fill.bytes / sizeof(float), fill.value);
    });
}

void perform(const pc_mask &mask, const Frame &frame) {
    constexpr float excluded = -std::numeric_limits<float>::infinity();
    const int64_t length = mask.length;
    for_each_cell(mask.grid, length, [&](int64_t a, int64_t b) {
        float *const scores = reinterpret_cast<float *>(frame.at(mask.scores) + a);
        const char *const from = frame.at(mask.mask) + b;
        if (mask.dtype != PC_BOOL) {
            const float *const addends = reinterpret_cast<const float *>(from);
            for (int64_t i = 0; i < length; ++i) scores[i] += addends[i];
        } else if (std::memchr(from, 0, length)) {
            // A sum, as in torch's attention, so that an excluded NaN stays one.
            for (int64_t i = 0; i < length; ++i) scores[i] += from[i] ? 0.0f : excluded;
        }
    });
}

template <typename Spec> class Move final : public Step {
  public:
    explicit Move(const Spec &spec) : spec_(spec) {}
    void run(Frame &frame) const override { perform(spec_, frame); }

  private:
    Spec spec_;
};

} // namespace
} // namespace primcache

using namespace primcache;

pc_status pc_add_copy(pc_plan *plan, const pc_copy *step) {
    return add_step<Move<pc_copy>>(plan, step);
}

pc_status pc_add_indexed_copy(pc_plan *plan, const pc_indexed_copy *step) {
    return add_step<Move<pc_indexed_copy>>(plan, step);
}

pc_status pc_add_fill(pc_plan *plan, const pc_fill *step) {
    return add_step<Move<pc_fill>>(plan, step);
}

pc_status pc_add_mask(pc_plan *plan, const pc_mask *step) {
    return add_step<Move<pc_mask>>(plan, step);
}
