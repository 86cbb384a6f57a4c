// The moments of long rows, for oneDNN's layer norm.
#include "kernels/rows/moments.hpp"

#include "kernels/builds.hpp"

namespace primcache::PC_ISA {
namespace {

template <pc_dtype dtype> class Moments final : public Step {
  public:
    explicit Moments(const pc_moments &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override {
        return {threads_for(3 * spec_.rows * spec_.columns, frame.threads)};
    }

    void run(const Frame &frame, Team &team) const override {
        const int64_t rows = spec_.rows, length = spec_.columns;
        float *const means = frame.floats(spec_.moments), *const variances = means + rows;
        team.for_each(rows, needs(frame).threads, [&](int64_t index, int64_t) {
            const char *const row = frame.at(spec_.source) + index * length * bytes_of(dtype);
            const auto [centre, shift, variance] = moments_of<dtype>(row, length);
            means[index] = centre + shift;
            variances[index] = variance;
        });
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
