// Tiles of the input and the filters are transformed into 16 planes, each plane is a product of its
// own, and the products are transformed back.
#include "kernels/images/winograd.hpp"

#include "kernels/products/loops.hpp"

namespace primcache::PC_ISA {
namespace {

using Math = Widening<PC_FLOAT32>;

constexpr int64_t planes = 16, taps = 9;
constexpr int64_t most_channels = 512;
constexpr float zeros[most_channels] = {};
// Small chunks of tiles stay in the cache, but each reads all the filters again.
constexpr int64_t least_chunk = 66, tiles_for_each_group = 24;
constexpr int64_t least_for_threads = 1 << 19;

// Planes a whole number of pages apart would compete for one set of the cache.
constexpr int64_t plane_floats(int64_t floats) { return (pieces(floats, 16) | 1) * 16; }

// G g G^T for a panel's filters on one channel, each of whose 16 values goes to a plane of its own.
template <pc_dtype dtype>
void transform_filters(const char *panel, int64_t channel, int64_t channels, float *to,
                       int64_t plane) {
    const auto spread = [](const Vector &a, const Vector &b, const Vector &c, Vector *out,
                           int step) {
        out[0] = a;
        out[step] = (a + c + b) * 0.5f;
        out[2 * step] = (a + c - b) * 0.5f;
        out[3 * step] = c;
    };
    constexpr int parts = Widening<dtype>::parts;
    for (int v = 0; v < panel_vectors; ++v) {
        const auto tap = [&](int index) {
            const char *const line = panel + (index * channels + channel) / parts * line_bytes;
            return Widening<dtype>::weights(line, channel % parts, v);
        };
        Vector tall[12], square[planes];
        for (int x = 0; x < 3; ++x) spread(tap(x), tap(3 + x), tap(6 + x), tall + x, 3);
        for (int y = 0; y < 4; ++y)
            spread(tall[3 * y], tall[3 * y + 1], tall[3 * y + 2], square + 4 * y, 1);
        for (int index = 0; index < planes; ++index)
            store(to + index * plane + v * lanes, square[index]);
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

// A^T m A for one tile, into two adjacent rows of `upper` and of `lower`. Gives a lane that is not
// 0 if a sum was not finite.
Vector transform_output(const float *from, int64_t plane, int64_t columns, float *upper,
                        float *lower) {
    Vector any_nan = {};
    for (int64_t at = 0; at < columns; at += lanes) {
        Vector wide[8];
        for (int x = 0; x < 4; ++x) {
            const auto row = [&](int y) { return load(from + (4 * y + x) * plane + at); };
            wide[x] = row(0) + row(1) + row(2);
            wide[4 + x] = row(1) - row(2) - row(3);
        }
        for (int index = 0; index < 4; ++index) {
            const Vector *m = wide + index / 2 * 4;
            const Vector sum = index % 2 ? m[1] - m[2] - m[3] : m[0] + m[1] + m[2];
            const Vector nan_unless_finite = sum - sum;
            store((index / 2 ? lower : upper) + index % 2 * group_columns + at,
                  sum + nan_unless_finite);
            any_nan += nan_unless_finite;
        }
    }
    return any_nan;
}

// One call's division of the work. A piece is one chunk of tiles by one group of outputs.
class Transforms {
  public:
    Transforms(const Matrix &matrix, const Finish &finish, const Frame &frame, const Rows &rows)
        : matrix_(matrix), finish_(finish), windows_(*rows.windows), plane_(rows.result_plane),
          channels_(matrix.inner / taps), groups_(pieces(matrix.columns, group_columns)),
          down_(pieces(windows_.result[1], 2)), across_(pieces(windows_.result[2], 2)),
          tiles_(rows.count / windows_.result[1] / windows_.result[2] * down_ * across_),
          threads_(rows.count * matrix.columns * matrix.inner < least_for_threads ? 1
                                                                                  : frame.threads) {
        int64_t chunks = pieces(tiles_, std::max(least_chunk, tiles_for_each_group * groups_));
        while (chunks * groups_ % threads_) ++chunks;
        chunk_ = rounded_up(pieces(tiles_, chunks), Math::most_rows);
        filter_plane_ = plane_floats(channels_ * group_columns);
        input_plane_ = plane_floats(chunk_ * channels_);
        product_plane_ = plane_floats(chunk_ * group_columns);
    }

    Needs needs() const { return {threads_, 4 * (filter_floats() + threads_ * own_floats())}; }

    void run(const Frame &frame, Team &team) const {
        // Transformed on every call, since keeping them would take 16/9 of the weights' memory.
        float *const filters = reinterpret_cast<float *>(frame.workspace);
        team.for_each(matrix_.panels(), threads_, [&](int64_t panel, int64_t) {
            const char *const from = frame.slots[1] + panel * matrix_.panel_bytes();
            float *const to = filters + panel / group_panels * planes * filter_plane_ +
                              panel % group_panels * channels_ * panel_columns;
            with_widened_format(matrix_.dtype, [&](auto dtype) {
                for (int64_t channel = 0; channel < channels_; ++channel)
                    transform_filters<dtype>(from, channel, channels_, to + channel * panel_columns,
                                             filter_plane_);
            });
        });

        float *const inputs = filters + filter_floats() + team.worker(threads_) * own_floats();
        float *const products = inputs + planes * input_plane_;
        int64_t transformed = -1;
        team.for_each(pieces(tiles_, chunk_) * groups_, threads_, [&](int64_t piece, int64_t) {
            const int64_t first = piece / groups_ * chunk_, group = piece % groups_;
            const Span chunk{first, std::min(tiles_, first + chunk_)};
            const Span columns{group * group_columns,
                               std::min(matrix_.columns, (group + 1) * group_columns)};
            if (std::exchange(transformed, first) != first) transform_inputs(frame, chunk, inputs);
            multiply_planes(inputs, filters + group * planes * filter_plane_, products,
                            {chunk.size(), columns.size()});
            write_outputs(frame, chunk, columns, products);
        });
    }

  private:
    // Of a tile's first output. Tiles are numbered across the batch.
    struct Corner {
        int64_t image, y, x;
    };
    Corner corner(int64_t tile) const {
        return {tile / across_ / down_, tile / across_ % down_ * 2, tile % across_ * 2};
    }

    int64_t filter_floats() const { return groups_ * planes * filter_plane_; }
    int64_t own_floats() const { return planes * (input_plane_ + product_plane_); }

    void transform_inputs(const Frame &frame, Span chunk, float *to) const {
        const int64_t height = windows_.source[1], width = windows_.source[2];
        const int64_t pitch = windows_.position_bytes / 4;
        const float *const images = reinterpret_cast<const float *>(frame.slots[0]);
        for (int64_t tile = chunk.begin; tile < chunk.end; ++tile, to += channels_) {
            const auto [image, top, left] = corner(tile);
            const float *patch[planes];
            for (int index = 0; index < planes; ++index) {
                const int64_t y = top + index / 4 - windows_.pad_before[1];
                const int64_t x = left + index % 4 - windows_.pad_before[2];
                const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
                patch[index] =
                    is_inside ? images + ((image * height + y) * width + x) * pitch : zeros;
            }
            transform_input(patch, channels_, to, input_plane_);
        }
    }

    void multiply_planes(const float *inputs, const float *filters, float *products,
                         Extent extent) const {
        Strip strip = {};
        strip.pitch = 4 * channels_;
        strip.lines = channels_;
        strip.panel_bytes = channels_ * line_bytes;
        strip.columns = int(extent.columns);
        strip.panels = int(pieces(extent.columns, panel_columns));
        for (int64_t plane = 0; plane < planes; ++plane) {
            int64_t strips = pieces(extent.rows, Math::most_rows);
            strip.weights = reinterpret_cast<const char *>(filters + plane * filter_plane_);
            strip.ahead = strip.weights + (plane + 1 < planes ? 4 * filter_plane_ : 0);
            strip.pace = pieces(line_bytes, strips);
            for (int64_t row = 0; row < extent.rows; --strips) {
                const int rows = int(pieces(extent.rows - row, strips));
                strip.inputs =
                    reinterpret_cast<const char *>(inputs + plane * input_plane_ + row * channels_);
                strip.sums = products + plane * product_plane_ + row * group_columns;
                multiply<Math>(strip, rows);
                strip.ahead += strip.lines * strip.pace;
                row += rows;
            }
        }
    }

    // A few neighbouring tiles at a time, which make two lines of adjacent positions.
    void write_outputs(const Frame &frame, Span chunk, Span columns, const float *products) const {
        constexpr int64_t most_tiles = 8;
        const int64_t height = windows_.result[1], width = windows_.result[2];
        alignas(64) float lines[2][2 * most_tiles][group_columns];
        Vector any_nan = {};
        for (int64_t tile = chunk.begin, count; tile < chunk.end; tile += count) {
            const auto [image, y, x] = corner(tile);
            count = std::min({most_tiles, chunk.end - tile, across_ - x / 2});
            for (int64_t at = 0; at < count; ++at, products += group_columns)
                any_nan += transform_output(products, product_plane_, columns.size(),
                                            lines[0][2 * at], lines[1][2 * at]);
            const Extent extent{std::min(2 * count, width - x), columns.size()};
            for (int64_t line = 0; line < std::min<int64_t>(2, height - y); ++line)
                finish_(frame, {(image * height + y + line) * width + x, columns.begin, extent,
                                dense_tile(lines[line], {extent.rows, group_columns}), plane_});
        }
        frame.repair_unless(!any(any_nan != 0));
    }

    Matrix matrix_;
    const Finish &finish_;
    const Windows &windows_;
    int64_t plane_, channels_, groups_, down_, across_, tiles_;
    int threads_;
    int64_t chunk_, filter_plane_, input_plane_, product_plane_;
};

class Winograd final : public Multiplier {
  public:
    explicit Winograd(const pc_product &spec)
        : matrix_(spec.matrix), finish_(spec.finish, spec.matrix.columns) {
        if (matrix_.is_int8() || matrix_.inner % (taps * panel_columns) ||
            matrix_.inner > taps * most_channels)
            throw Failure(PC_FAILED, "expected a multiple of 16 channels, up to 512, for Winograd");
    }

    pc_dtype window_dtype() const override { return PC_FLOAT32; }

    Needs needs(const Frame &frame, const Rows &rows) const override {
        return Transforms(matrix_, finish_, frame, rows).needs();
    }

    void run(const Frame &frame, const Rows &rows, Team &team) const override {
        Transforms(matrix_, finish_, frame, rows).run(frame, team);
    }

  private:
    Matrix matrix_;
    Finish finish_;
};

} // namespace

std::unique_ptr<Multiplier> winograd_multiplier(const pc_product &spec) {
    return std::make_unique<Winograd>(spec);
}

} // namespace primcache::PC_ISA
