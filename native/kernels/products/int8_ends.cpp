// The two ends of an int8 product whose middle is oneDNN's.
#include "kernels/builds.hpp"
#include "kernels/formats/quantize.hpp"

namespace primcache::PC_ISA {
namespace {

class Quantize final : public Step {
  public:
    explicit Quantize(const pc_quantize &spec) : spec_(spec), length_(rotated_size(spec.inner)) {}

    Needs needs(const Frame &frame) const override {
        const int threads = threads_for(4 * spec_.rows * length_, frame.threads);
        return {threads, threads * 4 * length_};
    }

    void run(const Frame &frame, Team &team) const override {
        const int threads = needs(frame).threads;
        const Tile source = dense_rows(frame.at(spec_.source), spec_.dtype, spec_.inner);
        team.for_each_range(spec_.rows, threads, [&](int64_t begin, int64_t end) {
            float *const spare =
                reinterpret_cast<float *>(frame.workspace) + team.worker(threads) * length_;
            for (int64_t row = begin; row < end; ++row) {
                const Scale scale = quantize_row(source.row(row), spec_.dtype, spec_.inner, spare,
                                                 frame.at(spec_.values) + row * length_);
                std::memcpy(frame.at(spec_.scales) + row * sizeof scale, &scale, sizeof scale);
            }
        });
    }

  private:
    pc_quantize spec_;
    int64_t length_;
};

class Rescale final : public Step {
  public:
    explicit Rescale(const pc_rescale &spec)
        : spec_(spec), matrix_(spec.matrix), finish_(spec.finish, spec.matrix.columns) {
        if (!matrix_.is_int8()) throw Failure(PC_FAILED, "expected an int8 matrix to rescale by");
        if (matrix_.spans() > 1)
            throw Failure(PC_FAILED, "expected at most " + std::to_string(int8_span) +
                                         " inputs for int32 sums, got " +
                                         std::to_string(matrix_.inner));
    }

    Needs needs(const Frame &frame) const override {
        return {threads_for(2 * spec_.rows * matrix_.columns, frame.threads)};
    }

    void run(const Frame &frame, Team &team) const override {
        const int64_t across = pieces(matrix_.columns, widest);
        team.for_each_range(spec_.rows * across, needs(frame).threads,
                            [&](int64_t begin, int64_t end) {
                                for (int64_t at = begin; at < end; ++at)
                                    run_patch(frame, at / across, at % across * widest);
                            });
    }

  private:
    static constexpr int64_t widest = 1024;

    void run_patch(const Frame &frame, int64_t row, int64_t column) const {
        alignas(64) float memory[widest];
        const Extent extent{1, std::min(widest, matrix_.columns - column)};
        const char *const scale = frame.at(spec_.scales) + row * sizeof(Scale);
        const char *const sums = frame.at(spec_.sums) + 4 * (row * matrix_.columns + column);
        const char *const tail = frame.at(spec_.tail), *totals = tail + matrix_.total(0, column);
        const char *const factors = tail + matrix_.factor(column);
        for_each_vector(extent.columns, [&](int64_t at, int count) {
            const Bits sum = bits_of(read_adjacent(sums + 4 * at, count));
            store(memory + at, scaled_back(sum, load<Scale>(scale), load<Bits>(totals + 4 * at),
                                           load(factors + 4 * at)));
        });
        const Patch patch{row, column, extent, dense_tile(memory, extent)};
        apply_exponents(patch, scale, tail + matrix_.exponent(column));
        finish_(frame, patch);
    }

    pc_rescale spec_;
    Matrix matrix_;
    Finish finish_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_quantize &spec) {
    return std::make_unique<Quantize>(spec);
}
std::unique_ptr<Step> make_step(const pc_rescale &spec) { return std::make_unique<Rescale>(spec); }

} // namespace primcache::PC_ISA
