// x / sqrt(mean(x^2) + epsilon) * weight, rounded where eager's separate operators round. Special
// values need no code, and a sum of squares that overflows in float32 gives zeros, as it does
// there.
#include <cmath>

#include "kernels/builds.hpp"
#include "kernels/formats/tiles.hpp"
#include "kernels/rows/norm_rows.hpp"

namespace primcache::PC_ISA {
namespace {

// A float32 sum of this many elements is carried over to a double, so that long rows stay accurate.
constexpr int64_t elements_per_carry = 128 * lanes;
// The processor works on the next row's sum while it waits for the square root of one.
constexpr int64_t rows_at_once = 4;

template <pc_dtype dtype> float sum_of_squares(const char *row, int64_t length) {
    double sum = 0;
    for (int64_t done = 0; done < length;) {
        const int64_t end = std::min(length, done + elements_per_carry);
        Vector parts[4] = {};
        for (; done + 4 * lanes <= end; done += 4 * lanes)
            for (int part = 0; part < 4; ++part) {
                const Vector x = Format<dtype>::read(row + (done + part * lanes) * bytes_of(dtype));
                parts[part] = fused(x, x, parts[part]);
            }
        for_each_vector(end - done, [&](int64_t column, int count) {
            Vector x = read_adjacent<dtype>(row + (done + column) * bytes_of(dtype), count);
            if (count < lanes) x = first_lanes(count) ? x : Vector{};
            parts[0] = fused(x, x, parts[0]);
        });
        sum += sum_of_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]));
        done = end;
    }
    return float(sum);
}

class RmsNorm final : public Step {
  public:
    explicit RmsNorm(const pc_rms_norm &spec) : spec_(spec) {
        for (const pc_operand operand : {spec.weight, spec.result})
            if (operand.dtype != PC_FLOAT32 && operand.dtype != spec.source.dtype)
                throw Failure(PC_FAILED, "expected float32 or the source's dtype");
    }

    Needs needs(const Frame &frame) const override {
        return {threads_for(frame.nest->elements(), frame.threads)};
    }

    void run(const Frame &frame, Team &team) const override {
        const NormRows rows(*frame.nest);
        rows.for_each_run(
            frame, needs(frame).threads, spec_.result.dtype, team, [&](int64_t begin, int64_t end) {
                with_constant(spec_.source.dtype, [&](auto dtype) {
                    const auto with_result = [&](auto weight) {
                        if (spec_.result.dtype == dtype)
                            run_rows<dtype, weight, dtype>(frame, rows, begin, end);
                        else
                            run_rows<dtype, weight, PC_FLOAT32>(frame, rows, begin, end);
                    };
                    spec_.weight.dtype == dtype ? with_result(dtype)
                                                : with_result(constant<PC_FLOAT32>);
                });
            });
    }

  private:
    template <pc_dtype dtype, pc_dtype weight_dtype, pc_dtype result_dtype>
    [[gnu::flatten, gnu::noinline]] void run_rows(const Frame &frame, const NormRows &all,
                                                  int64_t begin, int64_t end) const {
        const int64_t length = all.length;
        const char *const weights =
            spec_.weight.slot == PC_ABSENT ? nullptr : frame.slots[spec_.weight.slot];
        const bool rounds = spec_.rounds_before_weight, adds_one = spec_.adds_one_to_weight;
        for (; begin < end; begin += rows_at_once) {
            const int64_t rows = std::min(rows_at_once, end - begin);
            const char *sources[rows_at_once];
            float factors[rows_at_once];
            for (int64_t row = 0; row < rows; ++row) {
                sources[row] = all.at(frame, spec_.source, begin + row);
                const float mean = sum_of_squares<dtype>(sources[row], length) / float(length);
                factors[row] = 1 / std::sqrt(mean + spec_.epsilon);
            }
            for (int64_t row = 0; row < rows; ++row) {
                const char *const from = sources[row];
                char *const to = frame.slots[spec_.result.slot] +
                                 (begin + row) * length * bytes_of(result_dtype);
                const Vector factor = splat(factors[row]);
                const auto write_row = [&](auto weighted) {
                    for_each_vector(length, [&](int64_t column, int count) {
                        const Vector x =
                            read_adjacent<dtype>(from + column * bytes_of(dtype), count);
                        write_adjacent<result_dtype>(to + column * bytes_of(result_dtype),
                                                     weighted(x * factor, column, count), count);
                    });
                };
                const auto weight = [=](int64_t at, int count) {
                    return read_adjacent<weight_dtype>(weights + at * bytes_of(weight_dtype),
                                                       count);
                };
                if (!weights)
                    write_row([](Vector x, int64_t, int) { return x; });
                else if (adds_one)
                    write_row([&](Vector x, int64_t at, int n) { return x * (1 + weight(at, n)); });
                else if (rounds && dtype != PC_FLOAT32)
                    write_row([&](Vector x, int64_t at, int n) {
                        return rounded_to(dtype, x) * weight(at, n);
                    });
                else
                    write_row([&](Vector x, int64_t at, int n) { return x * weight(at, n); });
            }
        }
    }

    pc_rms_norm spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_rms_norm &spec) { return std::make_unique<RmsNorm>(spec); }

} // namespace primcache::PC_ISA
