// Copies between strided tensors of any size: side by side into a new one, or by indices into an
// old one.
#include <cstring>
#include <numeric>

#include "runtime/step.hpp"
#include "runtime/threads.hpp"

namespace primcache {
namespace {

// Copies square by square, where elements that are read side by side are written far apart.
template <typename Element>
void transpose(const char *from, char *to, const Nest &nest, int along, int threads, Team &team) {
    constexpr int64_t side = 32;
    const int64_t *const reads = nest.strides[0], *const writes = nest.strides[PC_RESULT];
    const int last = nest.rank - 1;
    const int64_t rows = nest.sizes[along], columns = nest.sizes[last];
    const int64_t down = pieces(rows, side), across = pieces(columns, side);
    const int64_t squares = nest.elements() / (rows * columns) * down * across;
    team.for_each_range(squares, threads, [&](int64_t at, int64_t end) {
        for (; at < end; ++at) {
            const int64_t column = at % across * side, row = at / across % down * side;
            int64_t outer = at / across / down;
            int64_t read = row + column * reads[last], written = row * writes[along] + column;
            for (int loop = last - 1; loop >= 0; --loop) {
                if (loop == along) continue;
                read += outer % nest.sizes[loop] * reads[loop];
                written += outer % nest.sizes[loop] * writes[loop];
                outer /= nest.sizes[loop];
            }
            const int64_t height = std::min(side, rows - row),
                          width = std::min(side, columns - column);
            const int64_t read_step = reads[last], write_step = writes[along];
            for (int64_t y = 0; y < height; ++y)
                for (int64_t x = 0; x < width; ++x)
                    std::memcpy(to + (written + y * write_step + x) * sizeof(Element),
                                from + (read + y + x * read_step) * sizeof(Element),
                                sizeof(Element));
        }
    });
}

// Copies a tensor to the places that `strides` give.
void copy_tensor(const char *from, const Shape &source, char *to, const int64_t *strides,
                 int64_t itemsize, int threads, Team &team) {
    Shape shapes[PC_RESULT + 1];
    shapes[0] = source;
    shapes[PC_RESULT] = {source.rank, source.sizes, strides};
    int order[Nest::most_loops];
    std::iota(order, order + source.rank, 0);
    const Nest nest = nest_of(shapes, order, -1);
    const int64_t *const reads = nest.strides[0], *const writes = nest.strides[PC_RESULT];
    const bool has_rows = reads[nest.rank - 1] == 1 && writes[nest.rank - 1] == 1;
    const int loops = nest.rank - has_rows;
    const int64_t length = has_rows ? nest.sizes[loops] : 1, elements = nest.elements();
    if (elements * itemsize < serial_copy_bytes) threads = 1;
    const int along = std::find(reads, reads + nest.rank, 1) - reads;
    if (along < nest.rank - 1 && writes[nest.rank - 1] == 1 && (itemsize == 4 || itemsize == 2))
        return (itemsize == 4 ? transpose<uint32_t> : transpose<uint16_t>)(from, to, nest, along,
                                                                           threads, team);
    team.for_each_range(elements, threads, [&](int64_t at, int64_t end) {
        while (at < end) {
            const int64_t column = at % length, count = std::min(length - column, end - at);
            int64_t row = at / length, read = column, written = column;
            for (int loop = loops - 1; loop >= 0; row /= nest.sizes[loop--]) {
                read += row % nest.sizes[loop] * reads[loop];
                written += row % nest.sizes[loop] * writes[loop];
            }
            std::memcpy(to + written * itemsize, from + read * itemsize, count * itemsize);
            at += count;
        }
    });
}

bool has_strides(const Shape &shape, const int64_t *strides) {
    for (int dim = 0; dim < shape.rank; ++dim)
        if (shape.sizes[dim] != 1 && shape.strides[dim] != strides[dim]) return false;
    return true;
}

class Concatenate final : public Step {
  public:
    explicit Concatenate(const pc_concatenate &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override {
        return {frame.nest->elements() * spec_.itemsize < serial_copy_bytes ? 1 : frame.threads};
    }

    void run(const Frame &frame, Team &team) const override {
        const int64_t *const strides = frame.shape(PC_RESULT).strides;
        char *to = frame.slots[PC_RESULT];
        for (int slot = 0; slot < PC_RESULT; ++slot) {
            const Shape part = frame.shape(slot);
            if (!part.is_tensor()) continue;
            if (frame.slots[slot] != to || !has_strides(part, strides))
                copy_tensor(frame.slots[slot], part, to, strides, spec_.itemsize, frame.threads,
                            team);
            to += part.sizes[spec_.dim] * strides[spec_.dim] * spec_.itemsize;
        }
    }

  private:
    pc_concatenate spec_;
};

class IndexCopy final : public Step {
  public:
    explicit IndexCopy(const pc_index_copy &spec) : spec_(spec) {}

    Needs needs(const Frame &) const override { return {}; }

    void run(const Frame &frame, Team &team) const override {
        const Shape source = frame.shape(1), result = frame.shape(PC_RESULT);
        const int64_t dim = spec_.dim, itemsize = spec_.itemsize, length = source.sizes[dim];
        int64_t sizes[Nest::most_loops];
        std::copy_n(source.sizes, source.rank, sizes);
        sizes[dim] = 1;
        const auto index = [&](int64_t at) {
            int64_t value;
            std::memcpy(&value, frame.slots[0] + at * sizeof value, sizeof value);
            return value;
        };
        // One thread goes through the indices, so that the last of two equal ones wins.
        team.for_each(1, 1, [&](int64_t, int64_t) {
            for (int64_t at = 0; at < length; ++at)
                if (index(at) < 0 || index(at) >= result.sizes[dim])
                    return frame.repair_unless(false);
            Team alone;
            for (int64_t at = 0; at < length; ++at)
                copy_tensor(frame.slots[1] + at * source.strides[dim] * itemsize,
                            {source.rank, sizes, source.strides},
                            frame.slots[PC_RESULT] + index(at) * result.strides[dim] * itemsize,
                            result.strides, itemsize, 1, alone);
        });
    }

  private:
    pc_index_copy spec_;
};

} // namespace
} // namespace primcache

using namespace primcache;

pc_status pc_add_concatenate(pc_plan *plan, const pc_concatenate *step) {
    return add_step<Concatenate>(plan, step);
}

pc_status pc_add_index_copy(pc_plan *plan, const pc_index_copy *step) {
    return add_step<IndexCopy>(plan, step);
}
