// (x - mean) / sqrt(variance + epsilon) * weight + bias, in float32 and rounded once.
#include <cmath>

#include "kernels/builds.hpp"
#include "kernels/rows/moments.hpp"
#include "kernels/rows/norm_rows.hpp"

namespace primcache::PC_ISA {
namespace {

// Beyond these, squares overflow or underflow, and eager's answer depends on its order of sums.
constexpr double least_square = 1e-30, largest_square = 1e30;

// The processor works on the next row's sums while it waits for the square root of one.
constexpr int64_t rows_at_once = 4;

class LayerNorm final : public Step {
  public:
    explicit LayerNorm(const pc_layer_norm &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override {
        return {threads_for(3 * frame.nest->elements(), frame.threads)};
    }

    void run(const Frame &frame, Team &team) const override {
        const NormRows rows(*frame.nest);
        rows.for_each_run(frame, needs(frame).threads, spec_.source.dtype, team,
                          [&](int64_t begin, int64_t end) {
                              with_constant(spec_.source.dtype, [&](auto dtype) {
                                  const bool is_plain =
                                      spec_.parameter_dtype == dtype
                                          ? run_rows<dtype, dtype>(frame, rows, begin, end)
                                          : run_rows<dtype, PC_FLOAT32>(frame, rows, begin, end);
                                  frame.repair_unless(is_plain);
                              });
                          });
    }

  private:
    template <pc_dtype dtype, pc_dtype parameter_dtype>
    [[gnu::flatten, gnu::noinline]] bool run_rows(const Frame &frame, const NormRows &all,
                                                  int64_t begin, int64_t end) const {
        const int64_t length = all.length;
        const char *const weight = frame.at(spec_.weight), *const bias = frame.at(spec_.bias);
        bool is_plain = true;
        for (; begin < end; begin += rows_at_once) {
            const int64_t rows = std::min(rows_at_once, end - begin);
            RowMoments moments[rows_at_once];
            float factors[rows_at_once];
            for (int64_t row = 0; row < rows; ++row) {
                moments[row] = moments_of<dtype>(all.at(frame, spec_.source, begin + row), length);
                const double mean = moments[row].centre;
                const double square = moments[row].variance + spec_.epsilon;
                is_plain &= square > least_square && square + mean * mean < largest_square;
                factors[row] = 1 / std::sqrt(square);
            }
            for (int64_t row = 0; row < rows; ++row) {
                const char *const from = all.at(frame, spec_.source, begin + row);
                char *const to = frame.slots[PC_RESULT] + (begin + row) * length * bytes_of(dtype);
                const float centre = moments[row].centre, shift = moments[row].shift;
                const float factor = factors[row];
                for_each_vector(length, [&](int64_t column, int count) {
                    const int64_t at = column * bytes_of(dtype);
                    const int64_t own = column * bytes_of(parameter_dtype);
                    Vector x = (read_adjacent<dtype>(from + at, count) - centre - shift) * factor;
                    if (weight) x *= read_adjacent<parameter_dtype>(weight + own, count);
                    if (bias) x += read_adjacent<parameter_dtype>(bias + own, count);
                    write_adjacent<dtype>(to + at, x, count);
                });
            }
        }
        return is_plain;
    }

    pc_layer_norm spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_layer_norm &spec) {
    return std::make_unique<LayerNorm>(spec);
}

} // namespace primcache::PC_ISA
