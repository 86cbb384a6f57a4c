// The rotary embedding: x * cos + cat(-second half, first half) * sin. It rounds where eager's
// separate operators round, and so gives their bits.
#include <cstring>

#include "kernels/builds.hpp"
#include "kernels/elements.hpp"
#include "kernels/shares.hpp"

namespace primcache::PC_ISA {
namespace {

class Rotary final : public Step {
  public:
    explicit Rotary(const pc_rotary &spec) : spec_(spec) {}

    void run(Frame &frame) const override {
        const int64_t *sizes = spec_.result.sizes, rows = sizes[0] * sizes[1] * sizes[2];
        const int threads = threads_for(rows * sizes[3], spec_.threads);
        for_each_share(rows, threads, [&](int64_t begin, int64_t end, int) {
            with_constant(spec_.result.dtype,
                          [&](auto dtype) { run_rows<dtype>(frame, begin, end); });
        });
    }

  private:
    template <pc_dtype dtype>
    [[gnu::flatten]] void run_rows(const Frame &frame, int64_t row, int64_t end) const {
        constexpr int64_t bytes = bytes_of(dtype);
        const int64_t *sizes = spec_.result.sizes, turned = spec_.cos.sizes[3], half = turned / 2;
        for (; row < end; ++row) {
            const int64_t line = row / sizes[2], i = line / sizes[1], j = line % sizes[1];
            const auto row_of = [&](int slot, const pc_tensor &tensor) {
                const int64_t *strides = tensor.strides, k = row - line * sizes[2];
                return frame.slots[slot] +
                       bytes * (i * strides[0] + j * strides[1] + k * strides[2]);
            };
            const char *x = row_of(0, spec_.source);
            const char *cos = row_of(1, spec_.cos), *sin = row_of(2, spec_.sin);
            char *const to = row_of(PC_RESULT, spec_.result);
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
            if (turned < sizes[3])
                std::memcpy(to + turned * bytes, x + turned * bytes, (sizes[3] - turned) * bytes);
        }
    }

    pc_rotary spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_rotary &spec) { return std::make_unique<Rotary>(spec); }

} // namespace primcache::PC_ISA
