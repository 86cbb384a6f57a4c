// A transposed convolution: a product gives what each position of the source adds under each tap,
// and each position of the result then sums what falls on it. Both go a slab at a time, so that the
// products are still in the cache. A slab is some layers of the outermost spatial dimension,
// counted through all images. A depthwise one needs no product: it scales each term as it adds it.
#include "kernels/builds.hpp"
#include "kernels/products/product.hpp"
#include "kernels/windows/lines.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int64_t slab_bytes_per_thread = 384 << 10;
// With fewer, fetching the weights again would take longer than the cache saves.
constexpr int64_t least_slab_rows = 384;
constexpr int64_t tile_positions = 64, tile_channels = 64;

constexpr int64_t floor_of(int64_t count, int64_t each) {
    return count >= 0 ? count / each : -pieces(-count, each);
}

// A depthwise weight, as one image whose positions are the taps.
Images as_one_image(Images filters) {
    filters.channels = std::exchange(filters.count, 1);
    filters.channel_stride = filters.image_stride;
    return filters;
}

// One call's division of the work. A depthwise one has no multiplier.
class Scattering {
  public:
    Scattering(const pc_transposed_convolution &spec, const Multiplier *multiplier,
               const Frame &frame)
        : spec_(spec), multiplier_(multiplier), given_(frame.shape(0), spec.rank, spec.dtype),
          source_(given_.channels_last(PC_FLOAT32)),
          result_(frame.shape(PC_RESULT), spec.rank, spec.dtype), outer_(3 - spec.rank),
          layer_rows_(source_.positions() / source_.sizes[outer_]),
          layers_(result_.count * result_.sizes[outer_]),
          threads_(threads_for(frame.nest->elements(), frame.threads)) {
        if (!multiplier) {
            std::copy_n(filters(frame).sizes, 3, spec_.window);
            spec_.matrix.columns = source_.channels;
            most_rows_ = filters(frame).positions();
            return;
        }
        const int64_t stride = spec.strides[outer_];
        const int64_t fitting = frame.threads * slab_bytes_per_thread / (4 * spec.matrix.columns);
        // Neighbouring slabs both compute the layers that reach into each.
        const int64_t shared = reach(outer_) / stride;
        const int64_t wanted =
            std::max(pieces(std::max(fitting, least_slab_rows), layer_rows_), 16 * shared) * stride;
        slab_layers_ = rounded_up(pieces(layers_, std::max<int64_t>(layers_ / wanted, 1)), stride);
        for (int64_t layer = 0; layer < layers_; layer += slab_layers_)
            most_rows_ = std::max(most_rows_, slab_at(layer).rows);
    }

    Needs needs(const Frame &frame) const {
        Needs most{threads_, 0};
        for (int64_t layer = 0; multiplier_ && layer < layers_; layer += slab_layers_) {
            const Needs needs = multiplier_->needs(frame, rows_of(slab_at(layer)));
            most = {std::max(most.threads, needs.threads),
                    std::max(most.workspace_bytes, needs.workspace_bytes)};
        }
        return {most.threads, most.workspace_bytes + copy_bytes() + products_bytes()};
    }

    void run(const Frame &frame, Team &team) const {
        char *const source = copy_bytes() ? frame.workspace : frame.slots[0];
        if (copy_bytes()) copy_images(frame.slots[0], given_, source, source_, threads_, team);
        if (!multiplier_) {
            const Images taps = filters(frame);
            copy_images(frame.slots[1], taps, frame.workspace + copy_bytes(),
                        taps.channels_last(PC_FLOAT32), 1, team);
            return add_up(frame, {0, layers_, 0, 0}, source, team);
        }
        Frame inner = frame;
        inner.kept = nullptr;
        inner.slots[PC_RESULT] = frame.workspace + copy_bytes();
        inner.workspace = inner.slots[PC_RESULT] + products_bytes();
        for (int64_t layer = 0; layer < layers_; layer += slab_layers_) {
            const Slab slab = slab_at(layer);
            inner.slots[0] = source + slab.first_row * source_.channels * 4;
            if (slab.rows) multiplier_->run(inner, rows_of(slab), team);
            add_up(frame, slab, inner.slots[PC_RESULT], team);
        }
    }

  private:
    struct Slab {
        int64_t begin, end;      // layers of the result
        int64_t first_row, rows; // positions of the source
    };

    Images filters(const Frame &frame) const {
        return as_one_image({frame.shape(1), spec_.rank, spec_.dtype});
    }
    int64_t reach(int dim) const { return (spec_.window[dim] - 1) * spec_.dilations[dim]; }
    int64_t copy_bytes() const { return given_.lies_like(source_) ? 0 : source_.bytes(); }
    int64_t products_bytes() const { return rounded_up(most_rows_ * spec_.matrix.columns * 4, 64); }
    static Rows rows_of(const Slab &slab) { return {std::max<int64_t>(slab.rows, 1), PC_FLOAT32}; }

    Slab slab_at(int64_t begin) const {
        const int64_t end = std::min(layers_, begin + slab_layers_);
        const int64_t from = source_.sizes[outer_], to = result_.sizes[outer_];
        // The first row after all that start at or before a position.
        const auto row_after = [&](int64_t layer, int64_t back) {
            const int64_t last =
                floor_of(layer % to + spec_.padding[outer_] - back, spec_.strides[outer_]);
            return (layer / to * from + std::clamp<int64_t>(last + 1, 0, from)) * layer_rows_;
        };
        const int64_t first = row_after(begin, reach(outer_) + 1);
        return {begin, end, first, std::max<int64_t>(row_after(end - 1, 0) - first, 0)};
    }

    // Calls body(tap, position of the source) for each tap that falls on a position of the result.
    template <typename Body> void for_each_tap(int dim, int64_t at, Body body) const {
        const int64_t stride = spec_.strides[dim], gap = spec_.dilations[dim];
        at += spec_.padding[dim];
        const int64_t last = std::min(at / stride, source_.sizes[dim] - 1);
        for (int64_t from = last, offset = at - last * stride; from >= 0 && offset <= reach(dim);
             --from, offset += stride)
            if (gap == 1 || offset % gap == 0) body(gap == 1 ? offset : offset / gap, from);
    }

    void add_up(const Frame &frame, const Slab &slab, const char *products, Team &team) const {
        // The slab's positions, counted through all images, fall into pieces of lines.
        const int64_t width = result_.sizes[2], each = result_.positions() / result_.sizes[outer_];
        const int64_t first = slab.begin * each, count = (slab.end - slab.begin) * each;
        team.for_each_range(pieces(count, 16), threads_, [&](int64_t begin, int64_t end) {
            end = first + std::min(16 * end, count);
            for (int64_t at = first + 16 * begin, length; at < end; at += length) {
                const int64_t x = at % width, line = at / width, plane = line / result_.sizes[1];
                length = std::min({tile_positions, width - x, end - at});
                add_tile(
                    frame, slab, products,
                    {plane / result_.sizes[0], plane % result_.sizes[0], line % result_.sizes[1]},
                    x, length);
            }
        });
    }

    [[gnu::flatten]] void add_tile(const Frame &frame, const Slab &slab, const char *products,
                                   const Line &line, int64_t start, int64_t length) const {
        const int64_t outputs = result_.channels, columns = spec_.matrix.columns;
        const char *const weights = frame.workspace + copy_bytes();
        const Tile whole = tile_of(frame.slots[PC_RESULT], result_, line);
        alignas(64) float spare[tile_positions * tile_channels], bias[tile_channels] = {};
        for (int64_t channel = 0; channel < outputs; channel += tile_channels) {
            const Extent extent{length, std::min(tile_channels, outputs - channel)};
            if (char *const given = frame.at(spec_.bias))
                gather(dense_rows(given, spec_.dtype, outputs).corner(0, channel),
                       dense_tile(bias, extent), {1, extent.columns});
            write_through(whole.corner(start, channel), spare, extent, [&](const Tile &to) {
                fill(to, extent, [&](int64_t, int64_t column, int) { return load(bias + column); });
                const auto add_line = [&](int64_t tap, int64_t source_line) {
                    const int64_t row = source_line * source_.sizes[2] - slab.first_row;
                    const int64_t at = row * columns + channel;
                    const int64_t of_tap = tap * spec_.window[2] * outputs;
                    if (multiplier_)
                        add_along_width<false>(products, at + of_tap, nullptr, to, start, extent);
                    else
                        add_along_width<true>(products, at, weights + 4 * (of_tap + channel), to,
                                              start, extent);
                };
                for_each_tap(0, line.z, [&](int64_t layer, int64_t z) {
                    for_each_tap(1, line.y, [&](int64_t row, int64_t y) {
                        add_line(layer * spec_.window[1] + row,
                                 (line.image * source_.sizes[0] + z) * source_.sizes[1] + y);
                    });
                });
            });
        }
    }

    // `offset` is where the line's first position would have its products, in floats.
    template <bool is_depthwise>
    void add_along_width(const char *products, int64_t offset, const char *weights, Tile to,
                         int64_t start, Extent extent) const {
        const int64_t stride = spec_.strides[2], columns = spec_.matrix.columns;
        for (int64_t tap = 0; tap < spec_.window[2]; ++tap) {
            const int64_t shift = tap * spec_.dilations[2] - spec_.padding[2] - start;
            const int64_t begin = std::max<int64_t>(floor_of(-shift - 1, stride) + 1, 0);
            const int64_t end =
                std::min(source_.sizes[2], floor_of(extent.rows - 1 - shift, stride) + 1);
            const int64_t of_tap = 4 * tap * result_.channels;
            const auto add = [=](int64_t x, int64_t column, int count, auto term) {
                const char *const from = products + 4 * (offset + x * columns + column);
                const Vector sum = read(to, x * stride + shift, column, count);
                write(to, x * stride + shift, column, term(from, sum), count);
            };
            if constexpr (is_depthwise)
                for_each_vector(extent.columns, [=](int64_t column, int count) {
                    const Vector weight = read_adjacent(weights + of_tap + 4 * column, count);
                    for (int64_t x = begin; x < end; ++x)
                        add(x, column, count, [=](const char *from, Vector sum) {
                            return fused(read_adjacent(from, count), weight, sum);
                        });
                });
            else
                for (int64_t x = begin; x < end; ++x)
                    for_each_vector(extent.columns, [=](int64_t column, int count) {
                        add(x, column, count, [=](const char *from, Vector sum) {
                            return sum + read_adjacent(from + of_tap, count);
                        });
                    });
        }
    }

    pc_transposed_convolution spec_;
    const Multiplier *multiplier_;
    Images given_, source_, result_;
    int outer_;
    int64_t layer_rows_; // the positions in one layer of the source
    int64_t layers_;     // of the result
    int threads_;
    int64_t slab_layers_ = 0, most_rows_ = 0;
};

pc_product product_of(const pc_matrix &matrix) {
    pc_product product{};
    product.matrix = matrix;
    product.finish.dtype = PC_FLOAT32;
    product.finish.result = {PC_RESULT, 0};
    product.finish.bias = product.finish.residual = {PC_ABSENT, 0};
    return product;
}

class TransposedConvolution final : public Step {
  public:
    explicit TransposedConvolution(const pc_transposed_convolution &spec)
        : spec_(spec),
          multiplier_(spec.matrix.columns ? Multiplier::of(product_of(spec.matrix)) : nullptr) {}

    Needs needs(const Frame &frame) const override {
        return Scattering(spec_, multiplier_.get(), frame).needs(frame);
    }
    void run(const Frame &frame, Team &team) const override {
        Scattering(spec_, multiplier_.get(), frame).run(frame, team);
    }

  private:
    pc_transposed_convolution spec_;
    std::unique_ptr<Multiplier> multiplier_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_transposed_convolution &spec) {
    return std::make_unique<TransposedConvolution>(spec);
}

} // namespace primcache::PC_ISA
