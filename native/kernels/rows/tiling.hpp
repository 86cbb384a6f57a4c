// Cuts a call's loops into tiles, and shares those among threads.
#pragma once

#include <algorithm>

#include "kernels/formats/tiles.hpp"
#include "runtime/step.hpp"

namespace primcache::PC_ISA {

constexpr int no_loop = -1;

inline int64_t size_of(const Nest &nest, int loop) {
    return loop == no_loop ? 1 : nest.sizes[loop];
}

inline bool is_tensor(pc_operand operand) {
    return operand.slot != PC_ABSENT && operand.slot != PC_NUMBER;
}

// In elements.
inline int64_t stride_of(const Nest &nest, pc_operand operand, int loop) {
    return is_tensor(operand) && loop != no_loop ? nest.strides[operand.slot][loop] : 0;
}

// The call's number, as an operand that is a number has it.
inline float number_of(const Frame &frame, pc_operand operand) {
    return rounded_to(operand.dtype, splat(load<float>(frame.slots[PC_NUMBER])))[0];
}

// Loops over a row take up to two vectors at a time. If largest.columns depends on the thread
// count it must be a multiple of that, so that each element meets the same code and gets the same
// bits.
struct Tiling {
    const Nest &nest;
    int row_loop; // may be no_loop, for tiles of one row
    int column_loop;
    Extent largest; // tiles at the far edges are smaller

    int64_t step(int loop) const {
        return loop == column_loop ? largest.columns : loop == row_loop ? largest.rows : 1;
    }
    int64_t tiles_along(int loop) const { return (nest.sizes[loop] + step(loop) - 1) / step(loop); }

    int64_t tiles() const {
        int64_t count = 1;
        for (int loop = 0; loop < nest.rank; ++loop) count *= tiles_along(loop);
        return count;
    }
};

// One tile's place in the loops. Tiles are numbered in the loops' order.
class Cursor {
  public:
    Cursor(const Tiling &tiling, int64_t number) : tiling_(tiling), nest_(tiling.nest) {
        for (int loop = nest_.rank - 1; number > 0; --loop) {
            start_[loop] = number % tiling.tiles_along(loop) * tiling.step(loop);
            number /= tiling.tiles_along(loop);
        }
    }

    // False if there is no next tile.
    bool advance() {
        for (int loop = nest_.rank - 1; loop >= 0; --loop) {
            start_[loop] += tiling_.step(loop);
            if (start_[loop] < nest_.sizes[loop]) return true;
            start_[loop] = 0;
        }
        return false;
    }

    Extent extent() const { return {length(tiling_.row_loop), length(tiling_.column_loop)}; }

    // The operand must be a tensor.
    Tile tile(const Frame &frame, pc_operand operand) const {
        const int64_t *strides = nest_.strides[operand.slot];
        const int64_t bytes = bytes_of(operand.dtype);
        int64_t offset = 0;
        for (int loop = 0; loop < nest_.rank; ++loop) offset += start_[loop] * strides[loop];
        return {frame.slots[operand.slot] + offset * bytes,
                stride_of(nest_, operand, tiling_.row_loop) * bytes,
                strides[tiling_.column_loop] * bytes, operand.dtype};
    }

    // For an operand that is no tensor, a tile that repeats `number`: the call's, or 0 if absent.
    Tile tile_or_number(const Frame &frame, pc_operand operand, float &number) const {
        if (is_tensor(operand)) return tile(frame, operand);
        number = operand.slot == PC_NUMBER ? number_of(frame, operand) : 0;
        return {reinterpret_cast<char *>(&number), 0, 0, PC_FLOAT32};
    }

  private:
    int64_t length(int loop) const {
        return loop == no_loop ? 1 : std::min(tiling_.step(loop), nest_.sizes[loop] - start_[loop]);
    }

    const Tiling &tiling_;
    const Nest &nest_;
    int64_t start_[Nest::most_loops] = {};
};

// Has the team call body(cursor) for each tile. Each thread starts on the share that it has in
// torch's kernels, and so finds its data in its own cache.
template <typename Body>
void for_each_tile(const Tiling &tiling, int threads, Team &team, Body body) {
    // One thread is spared the divisions that counting would take.
    team.for_each_range(threads > 1 ? tiling.tiles() : INT64_MAX, threads,
                        [&](int64_t tile, int64_t end) {
                            Cursor cursor(tiling, tile);
                            do body(cursor);
                            while (++tile < end && cursor.advance());
                        });
}

} // namespace primcache::PC_ISA
