// A 3x3 convolution by Winograd's F(2x2, 3x3): 16 multiplications for a tile of 4 outputs, not 36.
//
// Tiles of the input and the filters are transformed here, oneDNN multiplies them, and the products
// are transformed back. An output depends only on the inputs in its own window.
#include <exception>
#include <limits>

#include "kernels/builds.hpp"
#include "kernels/vectors.hpp"
#include "onednn/execute.hpp"
#include "runtime/scratch.hpp"
#include "runtime/threads.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int64_t block = 64, planes = 16, taps = 9, float_bytes = sizeof(float);
constexpr int64_t most_channels = 256;
constexpr float zeros[most_channels] = {};

// The tiles of 2x2 outputs, numbered across the batch.
class Tiles {
  public:
    explicit Tiles(const pc_primitive &convolution)
        : batch_(convolution.result.sizes[0]), rows_((convolution.result.sizes[2] + 1) / 2),
          columns_((convolution.result.sizes[3] + 1) / 2) {}

    struct Corner {
        int64_t image, y, x;
    };

    int64_t count() const { return batch_ * rows_ * columns_; }
    Corner corner(int64_t tile) const {
        return {tile / columns_ / rows_, tile / columns_ % rows_ * 2, tile % columns_ * 2};
    }

  private:
    int64_t batch_, rows_, columns_;
};

// Of a position's first channel, or -1 for a position outside the tensor.
int64_t offset_of(const pc_tensor &tensor, int64_t image, int64_t y, int64_t x) {
    if (y < 0 || y >= tensor.sizes[2] || x < 0 || x >= tensor.sizes[3]) return -1;
    return image * tensor.strides[0] + y * tensor.strides[2] + x * tensor.strides[3];
}

// G g G^T for one channel's filters, each of whose 16 values goes to a plane of its own.
void transform_filters(const float *weights, float *to, int64_t plane) {
    const auto spread = [](const Vector &a, const Vector &b, const Vector &c, Vector *out,
                           int step) {
        out[0] = a;
        out[step] = (a + c + b) * 0.5f;
        out[2 * step] = (a + c - b) * 0.5f;
        out[3 * step] = c;
    };
    for (int64_t at = 0; at < block; at += lanes) {
        const auto tap = [&](int index) { return load(weights + index * block + at); };
        Vector tall[12], square[planes];
        for (int x = 0; x < 3; ++x) spread(tap(x), tap(3 + x), tap(6 + x), tall + x, 3);
        for (int y = 0; y < 4; ++y)
            spread(tall[3 * y], tall[3 * y + 1], tall[3 * y + 2], square + 4 * y, 1);
        for (int index = 0; index < planes; ++index) store(to + index * plane + at, square[index]);
    }
}

// B^T d B for the 4x4 positions that a tile reads.
void transform_input(const float *const *patch, int64_t channels, float *to, int64_t plane) {
    const auto mix = [](Vector *d, int step) {
        const Vector a = d[0], b = d[step], c = d[2 * step], e = d[3 * step];
        d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - e;
    };
    for (int64_t at = 0; at < channels; at += lanes) {
        Vector square[planes];
        for (int index = 0; index < planes; ++index) square[index] = load(patch[index] + at);
        for (int x = 0; x < 4; ++x) mix(square + x, 4);
        for (int y = 0; y < 4; ++y) mix(square + 4 * y, 1);
        for (int index = 0; index < planes; ++index) store(to + index * plane + at, square[index]);
    }
}

// A^T m A for one tile and one block of outputs, then the bias, the residual and the floor.
bool transform_output(const float *from, int64_t plane, const float *bias,
                      const float *const *residuals, float floor, float *const *results) {
    Vector any_nan = {};
    for (int64_t at = 0; at < block; at += lanes) {
        Vector wide[8];
        for (int x = 0; x < 4; ++x) {
            const auto row = [&](int y) { return load(from + (4 * y + x) * plane + at); };
            wide[x] = row(0) + row(1) + row(2);
            wide[4 + x] = row(1) - row(2) - row(3);
        }
        for (int index = 0; index < 4; ++index) {
            if (!results[index]) continue;
            const Vector *m = wide + index / 2 * 4;
            const Vector sum = (index % 2 ? m[1] - m[2] - m[3] : m[0] + m[1] + m[2]) +
                               load(bias + at) + load(residuals[index] + at);
            const Vector nan_unless_finite = sum - sum;
            store(results[index] + at, (sum > floor ? sum : floor) + nan_unless_finite);
            any_nan += nan_unless_finite;
        }
    }
    float total = 0;
    for (int lane = 0; lane < lanes; ++lane) total += any_nan[lane];
    return total != 0;
}

class Winograd final : public Step {
  public:
    explicit Winograd(const pc_winograd &spec)
        : spec_(spec), convolution_(*spec.convolution), product_(*spec.kernel), chunk_(spec.chunk),
          channels_(convolution_.source.sizes[1]), blocks_(convolution_.result.sizes[1] / block) {
        if (channels_ > most_channels || channels_ % lanes || convolution_.result.sizes[1] % block)
            throw Failure(PC_FAILED, "expected whole vectors of up to 256 channels for Winograd");
    }

    int64_t workspace_bytes(const Nest *) const override {
        return filter_bytes() + convolution_.threads * lane_bytes();
    }

    // An output whose sum was not finite is NaN, and must be repaired.
    void run(Frame &frame) const override;

  private:
    int64_t filter_bytes() const { return blocks_ * planes * channels_ * block * float_bytes; }

    int64_t lane_bytes() const {
        return planes * chunk_ * (channels_ + block) * float_bytes +
               Scratch::aligned(product_.scratchpad_bytes);
    }

    bool run_lane(const Frame &frame, const float *filters, char *memory, int64_t begin,
                  int64_t end) const;

    pc_winograd spec_;
    pc_primitive convolution_;
    const pc_kernel &product_;
    int64_t chunk_, channels_, blocks_;
};

void Winograd::run(Frame &frame) const {
    // Transformed on every call, since keeping them would take 16/9 of the weights' memory.
    float *const filters = reinterpret_cast<float *>(frame.workspace);
    const ThreadCount threads(convolution_.threads);
    any_share(blocks_ * channels_, 0, [&](int64_t begin, int64_t end) {
        for (int64_t at = begin; at < end; ++at) {
            float *to = filters + (at / channels_ * planes * channels_ + at % channels_) * block;
            transform_filters(frame.floats(spec_.weights) + at * taps * block, to,
                              channels_ * block);
        }
        return false;
    });

    std::exception_ptr failure;
    const int64_t chunks = (Tiles(convolution_).count() + chunk_ - 1) / chunk_;
    frame.needs_repair |= any_share(chunks * blocks_, 0, [&](int64_t begin, int64_t end) {
        const int lane = convolution_.threads == 1 ? 0 : omp_get_thread_num();
        try {
            char *const memory = frame.workspace + filter_bytes() + lane * lane_bytes();
            return run_lane(frame, filters, memory, begin, end);
        } catch (...) { // none may leave a parallel region
#pragma omp critical
            failure = std::current_exception();
            return false;
        }
    });
    if (failure) std::rethrow_exception(failure);
}

// A piece of work is one chunk of tiles by one block of outputs, small enough to stay in the cache.
bool Winograd::run_lane(const Frame &frame, const float *filters, char *memory, int64_t begin,
                        int64_t end) const {
    float *const inputs = reinterpret_cast<float *>(memory);
    float *const products = inputs + planes * chunk_ * channels_;
    const Tiles tiles(convolution_);
    const float floor =
        convolution_.algorithm.name[0] ? 0 : -std::numeric_limits<float>::infinity();
    bool special = false;
    for (int64_t piece = begin; piece < end; ++piece) {
        const int64_t first = piece / blocks_ * chunk_, output = piece % blocks_ * block;
        for (int64_t row = 0; row < chunk_ && (piece == begin || output == 0); ++row) {
            // Rows past the last tile repeat it, so that the product reads no stale memory.
            const auto [image, y, x] = tiles.corner(std::min(first + row, tiles.count() - 1));
            const float *patch[planes];
            for (int index = 0; index < planes; ++index) {
                const int64_t at = offset_of(convolution_.source, image,
                                             y + index / 4 - convolution_.pad_before[0],
                                             x + index % 4 - convolution_.pad_before[1]);
                patch[index] = at < 0 ? zeros : frame.floats(spec_.source) + at;
            }
            transform_input(patch, channels_, inputs + row * channels_, chunk_ * channels_);
        }

        run_kernel(product_, nullptr, products + planes * chunk_ * block,
                   [&](const Argument &argument) -> const void * {
                       return argument.id == DNNL_ARG_SRC   ? inputs
                              : argument.id == DNNL_ARG_DST ? products
                                                            : filters + output * planes * channels_;
                   });

        const float *const bias =
            convolution_.bias.rank ? frame.floats(spec_.bias) + output : zeros;
        for (int64_t row = 0; row < std::min(chunk_, tiles.count() - first); ++row) {
            const auto [image, y, x] = tiles.corner(first + row);
            const float *residuals[4];
            float *results[4];
            for (int index = 0; index < 4; ++index) {
                const int64_t at =
                    offset_of(convolution_.result, image, y + index / 2, x + index % 2);
                results[index] = at < 0 ? nullptr : frame.floats(spec_.result) + at + output;
                const bool adds = at >= 0 && convolution_.residual.rank;
                residuals[index] = adds ? frame.floats(spec_.residual) + at + output : zeros;
            }
            special |= transform_output(products + row * block, chunk_ * block, bias, residuals,
                                        floor, results);
        }
    }
    return special;
}

} // namespace

std::unique_ptr<Step> make_step(const pc_winograd &spec) {
    return std::make_unique<Winograd>(spec);
}

} // namespace primcache::PC_ISA
