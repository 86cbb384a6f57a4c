// The steps between kernels: they move data to and from a kernel's layout, pad it and mask it.
#include <cstring>
#include <limits>

#include "runtime/step.hpp"
#include "runtime/threads.hpp"

namespace primcache {
namespace {

int threads_to_move(const pc_grid &grid, int64_t bytes, const Frame &frame) {
    const int64_t total = grid.sizes[0] * grid.sizes[1] * grid.sizes[2] * bytes;
    return total < serial_copy_bytes ? 1 : frame.threads;
}

int64_t cell_bytes(const pc_copy &copy) { return copy.bytes; }
int64_t cell_bytes(const pc_fill &fill) { return fill.bytes; }
int64_t cell_bytes(const pc_mask &mask) { return mask.length; }

// Calls body(result offset, source offset) for each cell.
template <typename Body>
void for_each_cell(const pc_grid &grid, int threads, Team &team, Body body) {
    const int64_t inner = grid.sizes[2], cells = grid.sizes[0] * grid.sizes[1] * inner;
    team.for_each_range(cells, threads, [&](int64_t cell, int64_t end) {
        while (cell < end) {
            const int64_t line = cell / inner, i = line / grid.sizes[1], j = line % grid.sizes[1];
            const int64_t to = i * grid.result[0] + j * grid.result[1];
            const int64_t from = i * grid.source[0] + j * grid.source[1];
            for (int64_t k = cell - line * inner; k < inner && cell < end; ++k, ++cell)
                body(to + k * grid.result[2], from + k * grid.source[2]);
        }
    });
}

void perform(const pc_copy &copy, const Frame &frame, int threads, Team &team) {
    char *const to = frame.at(copy.result);
    const char *const from = frame.at(copy.source);
    if (copy.grid.sizes[0] * copy.grid.sizes[1] * copy.grid.sizes[2] == 1)
        return team.for_each_range(copy.bytes, threads, [&](int64_t begin, int64_t end) {
            std::memcpy(to + begin, from + begin, end - begin);
        });
    for_each_cell(copy.grid, threads, team,
                  [&](int64_t a, int64_t b) { std::memcpy(to + a, from + b, copy.bytes); });
}

void perform(const pc_fill &fill, const Frame &frame, int threads, Team &team) {
    char *const to = frame.at(fill.result);
    for_each_cell(fill.grid, threads, team, [&](int64_t at, int64_t) {
        if (fill.value == 0)
            std::memset(to + at, 0, fill.bytes);
        else
            std::fill_n(reinterpret_cast<float *>(to + at), fill.bytes / sizeof(float), fill.value);
    });
}

void perform(const pc_mask &mask, const Frame &frame, int threads, Team &team) {
    constexpr float excluded = -std::numeric_limits<float>::infinity();
    const int64_t length = mask.length;
    for_each_cell(mask.grid, threads, team, [&](int64_t a, int64_t b) {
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

    Needs needs(const Frame &frame) const override {
        return {threads_to_move(spec_.grid, cell_bytes(spec_), frame)};
    }

    void run(const Frame &frame, Team &team) const override {
        if (cell_bytes(spec_) > 0) perform(spec_, frame, needs(frame).threads, team);
    }

  private:
    Spec spec_;
};

} // namespace
} // namespace primcache

using namespace primcache;

pc_status pc_add_copy(pc_plan *plan, const pc_copy *step) {
    return add_step<Move<pc_copy>>(plan, step);
}

pc_status pc_add_fill(pc_plan *plan, const pc_fill *step) {
    return add_step<Move<pc_fill>>(plan, step);
}

pc_status pc_add_mask(pc_plan *plan, const pc_mask *step) {
    return add_step<Move<pc_mask>>(plan, step);
}
