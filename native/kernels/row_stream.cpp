// One float32 row times a packed weight, at the speed at which memory delivers the weight.
#include <algorithm>

#include "kernels/builds.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int widest = 64;

// Prefetchers keep more of a weight on its way when it is read at several places at once. oneDNN's
// kernels read at one. See Blom, Rietveld and van Nieuwpoort, arXiv:2412.16001.
constexpr int streams = 4;

// One long chain of additions would have several times eager's rounding error.
constexpr int64_t steps_in_a_chain = 64;

template <int width>
void add_block_of(const float *row, const float *block, int64_t inner, float *sums) {
    const auto add_term = [&](int64_t at, float *to) {
#pragma omp simd
        for (int column = 0; column < width; ++column)
            to[column] += row[at] * block[at * width + column];
    };
    const int64_t length = inner / streams;
    for (int64_t first = 0; first < length; first += steps_in_a_chain) {
        float chain[width] = {};
        // Without an instruction of its own for each stream, Zen 5 fetches a third less.
        for (int64_t step = first; step < std::min(first + steps_in_a_chain, length); ++step)
#pragma GCC unroll streams
            for (int stream = 0; stream < streams; ++stream)
                add_term(stream * length + step, chain);
        for (int column = 0; column < width; ++column) sums[column] += chain[column];
    }
    for (int64_t at = streams * length; at < inner; ++at) add_term(at, sums);
}

void add_block(int64_t width, const float *row, const float *block, int64_t inner, float *sums) {
    switch (width) {
    case 16: return add_block_of<16>(row, block, inner, sums);
    case 24: return add_block_of<24>(row, block, inner, sums);
    case 32: return add_block_of<32>(row, block, inner, sums);
    case 48: return add_block_of<48>(row, block, inner, sums);
    default: return add_block_of<widest>(row, block, inner, sums);
    }
}

class RowStream final : public Step {
  public:
    explicit RowStream(const pc_stream &spec) : spec_(spec) {
        const int64_t width = spec.blocks.sizes[2];
        if (width != 16 && width != 24 && width != 32 && width != 48 && width != widest)
            throw Failure(PC_FAILED, "expected blocks of 16, 24, 32, 48 or 64 columns, got " +
                                         std::to_string(width));
    }

    void run(Frame &frame) const override {
        // Cores wait for memory unequally, so they don't get equal shares.
#pragma omp parallel for schedule(guided) num_threads(spec_.threads)
        for (int64_t block = 0; block < spec_.blocks.sizes[0]; ++block) run_block(frame, block);
    }

  private:
    void run_block(const Frame &frame, int64_t block) const {
        const pc_tensor &blocks = spec_.blocks;
        const int64_t inner = blocks.sizes[1], width = blocks.sizes[2], first = block * width;
        const float *const weights = frame.floats(spec_.weights) + block * blocks.strides[0];
        float sums[widest] = {};
        add_block(width, frame.floats(spec_.source), weights, inner, sums);

        const float *const bias = frame.floats(spec_.bias);
        const float *const residual = frame.floats(spec_.residual);
        float *const result = frame.floats(spec_.result);
        for (int64_t column = first; column < std::min(first + width, spec_.columns); ++column) {
            float sum = sums[column - first];
            if (bias) sum += bias[column];
            if (residual) sum += residual[column];
            result[column] = sum;
        }
    }

    pc_stream spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_stream &spec) { return std::make_unique<RowStream>(spec); }

} // namespace primcache::PC_ISA
