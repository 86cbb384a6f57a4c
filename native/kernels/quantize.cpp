#include "kernels/quantize.hpp"

#include <cmath>

#include "kernels/builds.hpp"
#include "kernels/rotation.hpp"
#include "kernels/shares.hpp"

namespace primcache::PC_ISA {

Scale quantize_row(const char *from, pc_dtype dtype, int64_t inner, float *spare, char *to) {
    const int64_t length = rotated_size(inner);
    const auto [low, high, exponent] = rotate_row(from, dtype, inner, spare);
    if (!(high > low)) {
        std::fill_n(to, length, 0);
        return {high, 0, 0};
    }
    // Rounding may move each end of the range half a step outwards, which makes 255 steps.
    const float factor = (high - low) / 254, inverse = 1 / factor;
    const Bits zero = nearest_integers(splat(-low * inverse));
#pragma GCC unroll 4
    for (int64_t at = 0; at < length; at += lanes)
        store_8_bits(to + at, nearest_integers(load(spare + at) * inverse) + zero);
    return {factor, int16_t(exponent), int16_t(zero[0])};
}

void scale_back(const Patch &patch, const char *scales, const Matrix &matrix, const char *tail) {
    const Tile sums = patch.sums;
    const auto [rows, columns] = patch.extent;
    const char *const factors = tail + matrix.factor(patch.column);
    const char *const exponents = tail + matrix.exponent(patch.column);
    Integers extremes = {};
    for (int64_t column = 0; column < columns; column += lanes)
        extremes |= load<Integers>(exponents + 4 * column);
    const bool has_extreme_column = any(extremes != 0);

    for (int64_t row = 0; row < rows; ++row) {
        const Scale scale = load<Scale>(scales + row * sizeof(Scale));
        float *const to = reinterpret_cast<float *>(sums.row(row));
        for (int64_t column = 0; column < columns; column += lanes)
            store(to + column, load(to + column) * (load(factors + 4 * column) * scale.factor));
        if (scale.exponent == 0 && !has_extreme_column) continue;
        for (int64_t column = 0; column < columns; ++column)
            to[column] =
                std::ldexp(to[column], scale.exponent + load<int32_t>(exponents + 4 * column));
    }
}

namespace {

class Quantize final : public Step {
  public:
    explicit Quantize(const pc_quantize &spec)
        : spec_(spec), length_(rotated_size(spec.inner)),
          threads_(threads_for(4 * spec.rows * length_, spec.threads)) {}

    int64_t workspace_bytes(const Nest *) const override { return threads_ * 4 * length_; }

    void run(Frame &frame) const override {
        const Tile source = dense_rows(frame.at(spec_.source), spec_.dtype, spec_.inner);
        for_each_share(spec_.rows, threads_, [&](int64_t begin, int64_t end, int thread) {
            float *const spare = reinterpret_cast<float *>(frame.workspace) + thread * length_;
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
    int threads_;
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

    void run(Frame &frame) const override {
        const int64_t across = pieces(matrix_.columns, widest);
        const int threads = threads_for(2 * spec_.rows * matrix_.columns, spec_.threads);
        for_each_share(spec_.rows * across, threads, [&](int64_t begin, int64_t end, int) {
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
        const uint32_t zero = load<Scale>(scale).zero;
        for_each_vector(extent.columns, [&](int64_t at, int count) {
            const Bits sum = bits_of(read_adjacent(sums + 4 * at, count));
            store(memory + at, to_float(Integers(sum - zero * load<Bits>(totals + 4 * at))));
        });
        const Patch patch{row, column, extent, dense_tile(memory, extent)};
        scale_back(patch, scale, matrix_, tail);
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
