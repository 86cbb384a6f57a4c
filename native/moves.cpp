#include "moves.hpp"

#include <cstring>
#include <limits>

#include "threads.hpp"

namespace primcache {
namespace {

constexpr int64_t serial_bytes = 32768;
constexpr float excluded = -std::numeric_limits<float>::infinity();

// Calls body(result offset, source offset) for each cell of the step's grid.
template <typename Body> void for_each_cell(const pc_step &step, Body body) {
    const pc_grid &grid = step.grid;
    const int64_t inner = grid.sizes[2], cells = grid.sizes[0] * grid.sizes[1] * inner;
    const int64_t serial_cells = std::max<int64_t>(2, serial_bytes / step.count);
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

// A sum, as in torch, so that an excluded NaN stays one.
void mask(float *scores, const char *keeps, int64_t count) {
    if (!std::memchr(keeps, 0, count)) return;
    for (int64_t i = 0; i < count; ++i) scores[i] += keeps[i] ? 0.0f : excluded;
}

void add(float *scores, const float *addends, int64_t count) {
    for (int64_t i = 0; i < count; ++i) scores[i] += addends[i];
}

} // namespace

void copy_bytes(char *to, const char *from, int64_t bytes) {
    any_share(bytes, serial_bytes, [&](int64_t begin, int64_t end) {
        std::memcpy(to + begin, from + begin, end - begin);
        return false;
    });
}

void move(const pc_step &step, char *to, const char *from) {
    const int64_t count = step.count;
    if (count == 0) return;
    const auto floats = [&](int64_t offset) { return reinterpret_cast<float *>(to + offset); };
    switch (step.action) {
    case PC_ZERO:
        return for_each_cell(step, [&](int64_t a, int64_t) { std::memset(to + a, 0, count); });
    case PC_EXCLUDE:
        return for_each_cell(step,
                             [&](int64_t a, int64_t) { std::fill_n(floats(a), count, excluded); });
    case PC_MASK:
        return for_each_cell(step, [&](int64_t a, int64_t b) { mask(floats(a), from + b, count); });
    case PC_ADD:
        return for_each_cell(step, [&](int64_t a, int64_t b) {
            add(floats(a), reinterpret_cast<const float *>(from + b), count);
        });
    default:
        if (step.grid.sizes[0] * step.grid.sizes[1] * step.grid.sizes[2] == 1)
            return copy_bytes(to, from, count);
        for_each_cell(step, [&](int64_t a, int64_t b) { std::memcpy(to + a, from + b, count); });
    }
}

} // namespace primcache
