// The mean and variance of each row, with an error that doesn't grow with the row's length.
#include <algorithm>

#include "kernels/builds.hpp"
#include "kernels/elements.hpp"

namespace primcache::PC_ISA {
namespace {

// A lane adds up only a few terms in float32, and then hands its sum on to a double.
constexpr int chains = 4, terms_in_a_chain = 8;

struct Sums {
    double deviations = 0;
    double squares = 0;
};

template <pc_dtype dtype> Sums sums_around(float centre, const char *row, int64_t length) {
    constexpr int64_t step = chains * lanes, block = terms_in_a_chain * step;
    Sums sums;
    for (int64_t first = 0; first < length; first += block) {
        Vector deviations[chains] = {}, squares[chains] = {};
        const auto add = [&](int chain, Vector deviation) {
            deviations[chain] += deviation;
            squares[chain] += deviation * deviation;
        };
        const auto read = [&](int64_t at, int count) {
            return read_adjacent<dtype>(row + at * bytes_of(dtype), count) - centre;
        };
        const int64_t end = std::min(first + block, length);
        int64_t at = first;
        for (; at + step <= end; at += step)
#pragma GCC unroll chains
            for (int chain = 0; chain < chains; ++chain)
                add(chain, read(at + chain * lanes, lanes));
        for_each_vector(end - at, [&](int64_t index, int count) {
            add(0, first_lanes(count) ? read(at + index, count) : Vector{});
        });
        const auto total = [](const Vector(&parts)[chains]) {
            return sum_of_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]));
        };
        sums.deviations += total(deviations);
        sums.squares += total(squares);
    }
    return sums;
}

template <pc_dtype dtype> class Moments final : public Step {
  public:
    explicit Moments(const pc_moments &spec) : spec_(spec) {}

    void run(Frame &frame) const override {
        const int64_t rows = spec_.rows, length = spec_.columns;
        float *const means = frame.floats(spec_.moments), *const variances = means + rows;
#pragma omp parallel for schedule(static) num_threads(spec_.threads)
        for (int64_t index = 0; index < rows; ++index) {
            const char *const row = frame.at(spec_.source) + index * length * bytes_of(dtype);
            const float centre = sums_around<dtype>(0, row, length).deviations / length;
            // The second pass also finds by how much the first was off.
            const Sums sums = sums_around<dtype>(centre, row, length);
            const double shift = sums.deviations / length;
            means[index] = centre + shift;
            variances[index] = std::max(sums.squares / length - shift * shift, 0.0);
        }
    }

  private:
    pc_moments spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_moments &spec) {
    return with_constant(spec.dtype, [&](auto dtype) -> std::unique_ptr<Step> {
        return std::make_unique<Moments<dtype>>(spec);
    });
}

} // namespace primcache::PC_ISA
