// The rotary embedding: x * cos + cat(-second half, first half) * sin. It rounds where eager's
// separate operators round, and so gives their bits.
#include <cstring>

#include "kernels/builds.hpp"
#include "kernels/formats/elements.hpp"

namespace primcache::PC_ISA {
namespace {

class Rotary final : public Step {
  public:
    explicit Rotary(const pc_rotary &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override {
        return {threads_for(frame.nest->elements(), frame.threads)};
    }

    void run(const Frame &frame, Team &team) const override {
        const int64_t rows = frame.nest->elements() / features(frame, PC_RESULT);
        team.for_each_range(rows, needs(frame).threads, [&](int64_t begin, int64_t end) {
            with_constant(spec_.dtype, [&](auto dtype) { run_rows<dtype>(frame, begin, end); });
        });
    }

  private:
    static int64_t features(const Frame &frame, int slot) {
        const Shape shape = frame.shape(slot);
        return shape.sizes[shape.rank - 1];
    }

    template <pc_dtype dtype>
    [[gnu::flatten]] static void run_rows(const Frame &frame, int64_t row, int64_t end) {
        constexpr int64_t bytes = bytes_of(dtype);
        const int64_t width = features(frame, PC_RESULT), turned = features(frame, 1),
                      half = turned / 2;
        const Shape result = frame.shape(PC_RESULT);
        for (; row < end; ++row) {
            int64_t index[Nest::most_loops], rest = row;
            for (int dim = result.rank - 2; dim >= 0; rest /= result.sizes[dim--])
                index[dim] = rest % result.sizes[dim];
            const auto row_of = [&](int slot) {
                const Shape shape = frame.shape(slot);
                int64_t offset = 0;
                for (int dim = 0; dim < shape.rank - 1; ++dim)
                    offset += index[dim + result.rank - shape.rank] * shape.strides[dim];
                return frame.slots[slot] + offset * bytes;
            };
            const char *const x = row_of(0), *const cos = row_of(1), *const sin = row_of(2);
            char *const to = row_of(PC_RESULT);
            for_each_vector(half, [&](int64_t column, int count) {
                const auto read = [&](const char *from, int64_t at) {
                    return read_adjacent<dtype>(from + at * bytes, count);
                };
                const auto turn = [&](int64_t at, Vector own, Vector other) {
                    const Vector sum = rounded_to(dtype, own * read(cos, at)) +
                                       rounded_to(dtype, other * read(sin, at));
                    write_adjacent<dtype>(to + at * bytes, sum, count);
                };
                const Vector first = read(x, column), second = read(x, half + column);
                turn(column, first, -second);
                turn(half + column, second, first);
            });
            if (turned < width)
                std::memcpy(to + turned * bytes, x + turned * bytes, (width - turned) * bytes);
        }
    }

    pc_rotary spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_rotary &spec) { return std::make_unique<Rotary>(spec); }

} // namespace primcache::PC_ISA
