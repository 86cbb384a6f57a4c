// Pooling and interpolation, a piece of one line of the result at a time. The source's lines under
// it are first merged into one, which stays in the cache, and that is then sampled along its width.
// A vector holds adjacent channels if the source has them so, and otherwise adjacent positions.
#include "kernels/builds.hpp"
#include "kernels/windows/lines.hpp"
#include "kernels/windows/taps.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int64_t piece_elements = 4096, most_positions = 512;
// So many terms are added in one chain, which bounds the error of a long sum.
constexpr int64_t chain_length = 64;

enum class Merge { maximum, sum, blend, copy };

template <Merge merge> Vector neutral() { return splat(merge == Merge::maximum ? -infinity : 0); }

template <Merge merge> Vector merged(Vector a, Vector b) {
    return merge == Merge::maximum ? maximum(a, b) : a + b;
}

// Of tap(0) to tap(count - 1). Only a sum is divided, by `weight`.
template <Merge merge, typename Tap> Vector sampled(int64_t count, Vector weight, Tap tap) {
    if constexpr (merge == Merge::copy) return tap(0);
    if constexpr (merge == Merge::blend) return fused(tap(1), weight, tap(0) * (1 - weight));
    if (count == 2) {
        const Vector pair = merged<merge>(tap(0), tap(1));
        return merge == Merge::sum ? pair / weight : pair;
    }
    Vector total = neutral<merge>();
    for (int64_t at = 0; at < count;) {
        const int64_t end = std::min(count, at + chain_length);
        Vector chain = tap(at++);
        for (; at < end; ++at) chain = merged<merge>(chain, tap(at));
        total = merged<merge>(total, chain);
    }
    return merge == Merge::sum ? total / weight : total;
}

// The taps along the width, for some adjacent positions of the result.
struct Stretch {
    int64_t start = -1, length = 0; // in the result
    int64_t begin = 0, end = 0;     // in the source
    int64_t most_taps = 0, gap = 0;
    // Padded to whole vectors. `firsts` count from `begin`.
    int32_t firsts[most_positions], counts[most_positions], gaps[most_positions];
    float weights[most_positions];

    void cover(const Axis &axis, int64_t first, int64_t count) {
        start = first, length = count, begin = INT64_MAX, end = most_taps = gap = 0;
        for (int64_t at = 0; at < rounded_up(count, lanes); ++at) {
            const Taps taps = axis(first + std::min(at, count - 1));
            firsts[at] = taps.first, counts[at] = taps.count, gaps[at] = taps.gap;
            weights[at] = taps.weight;
            if (taps.count) begin = std::min(begin, taps.first), end = std::max(end, taps.end());
            most_taps = std::max(most_taps, taps.count), gap = std::max(gap, taps.gap);
        }
        if (!most_taps) begin = 0, end = 1;
        for (int64_t at = 0; at < rounded_up(count, lanes); ++at)
            firsts[at] = counts[at] ? firsts[at] - begin : 0;
    }
};

// A small plane that is averaged whole is one line, if its positions are evenly spaced.
Images flattened(const pc_resample &spec, Images source, const Images &result) {
    if (spec.sampling != PC_ADAPTIVE_AVERAGE || result.positions() != 1) return source;
    if (source.channel_stride == 1 || source.positions() > piece_elements) return source;
    for (int dim = 1; dim >= 0; --dim)
        if (source.strides[dim] == source.sizes[2] * source.strides[2])
            source.sizes[2] *= std::exchange(source.sizes[dim], 1);
    return source;
}

// One call's division of the work.
class Resampling {
  public:
    Resampling(const pc_resample &spec, const Frame &frame)
        : spec_(spec), result_(frame.shape(PC_RESULT), spec.rank, spec.dtype),
          source_(flattened(spec, {frame.shape(0), spec.rank, spec.dtype}, result_)),
          axes_{{spec, 0, source_, result_},
                {spec, 1, source_, result_},
                {spec, 2, source_, result_}},
          is_by_channels_(source_.channel_stride == 1),
          threads_(threads_for(frame.shape(0).elements() + frame.nest->elements(), frame.threads)) {
        const Axis &width = axes_[2];
        const int64_t wanted = is_by_channels_ ? std::min<int64_t>(source_.channels, 256) : 4;
        positions_ = std::min(result_.sizes[2], most_positions);
        while (positions_ > lanes && std::max(positions_, width.span(positions_)) * wanted >
                                         std::max(piece_elements, 4 * width.span(1) * wanted))
            positions_ = rounded_up(positions_ / 2, lanes);
        span_ = width.span(positions_);
        const int64_t fitting = piece_elements / std::max(span_, positions_);
        channels_ = is_by_channels_ ? rounded_up(std::max<int64_t>(fitting, 64), 16)
                                    : std::clamp<int64_t>(fitting, 1, 32);
        channels_ = std::min(channels_, source_.channels);
        blocks_ = pieces(source_.channels, channels_);
    }

    Needs needs() const { return {threads_, threads_ * own_floats() * 4}; }

    template <Merge merge> void run(const Frame &frame, Team &team) const {
        const int64_t lines = result_.count * blocks_ * result_.sizes[0] * result_.sizes[1];
        const int64_t width = result_.sizes[2];
        Stretch stretch;
        team.for_each_range(
            pieces(width, positions_) * lines, threads_, [&](int64_t piece, int64_t end) {
                float *const spare = reinterpret_cast<float *>(frame.workspace) +
                                     team.worker(threads_) * own_floats();
                for (; piece < end; ++piece) {
                    const int64_t start = piece / lines * positions_;
                    if (stretch.start != start)
                        stretch.cover(axes_[2], start, std::min(positions_, width - start));
                    run_piece<merge>(frame, stretch, piece % lines, spare);
                }
            });
    }

  private:
    // Taps that don't count may be loaded, from up to a window and two vectors past a line's end.
    int64_t line_floats() const { return rounded_up((channels_ + 1) * span_ + 2 * lanes, 16); }
    int64_t own_floats() const {
        return 2 * line_floats() + rounded_up(channels_ * positions_, 16);
    }

    Tile oriented(const Tile &tile) const { return is_by_channels_ ? tile : flipped(tile); }
    Extent extent_of(int64_t positions, int64_t channels) const {
        return is_by_channels_ ? Extent{positions, channels} : Extent{channels, positions};
    }

    template <Merge merge>
    void run_piece(const Frame &frame, const Stretch &stretch, int64_t index, float *spare) const {
        const auto next = [&](int64_t count) {
            return std::exchange(index, index / count) % count;
        };
        const int64_t y = next(result_.sizes[1]), z = next(result_.sizes[0]);
        const int64_t channel = next(blocks_) * channels_, image = index;
        const int64_t channels = std::min(channels_, source_.channels - channel);
        const Taps depth = axes_[0](z), height = axes_[1](y);

        const Tile line =
            merge_lines<merge>(depth, height, extent_of(stretch.end - stretch.begin, channels),
                               spare, [&](int64_t at_z, int64_t at_y) {
                                   const Tile whole =
                                       tile_of(frame.slots[0], source_, {image, at_z, at_y});
                                   return oriented(whole.corner(stretch.begin, channel));
                               });
        const Tile to = tile_of(frame.slots[PC_RESULT], result_, {image, z, y});
        const float area = merge == Merge::sum ? depth.weight * height.weight : 1;
        write_through(oriented(to.corner(stretch.start, channel)), spare + 2 * line_floats(),
                      extent_of(stretch.length, channels), [&](const Tile &rows) {
                          if (is_by_channels_)
                              sample_channels<merge>(line, rows, stretch, channels, area);
                          else if (is_wide(stretch))
                              sample_windows<merge>(line, rows, stretch, channels, area);
                          else
                              sample_positions<merge>(line, rows, stretch, channels, area);
                      });
    }

    static bool is_wide(const Stretch &stretch) {
        return stretch.gap == 1 &&
               stretch.most_taps >= (stretch.length < lanes ? lanes : 4 * lanes);
    }

    // Float32 rows, in `spare` unless one line of the source serves as it is.
    template <Merge merge, typename Source>
    [[gnu::flatten]] Tile merge_lines(const Taps &depth, const Taps &height, Extent extent,
                                      float *spare, Source source) const {
        const Tile total = dense_tile(spare, extent);
        const auto share = [](const Taps &taps, int64_t at) {
            return at || taps.count == 1 ? taps.weight : 1 - taps.weight;
        };
        const int64_t count = depth.count * height.count;
        if (count == 0) fill(total, extent, [](int64_t, int64_t, int) { return neutral<merge>(); });
        Tile so_far = total;
        float so_far_share = 1;
        for (int64_t z = 0; z < depth.count; ++z)
            for (int64_t y = 0; y < height.count; ++y) {
                Tile line = source(depth.first + z * depth.gap, height.first + y * height.gap);
                const bool is_first = z == 0 && y == 0;
                // Only `spare` may be read past its end, as sampling by positions does.
                if (!line.has_rows_of(PC_FLOAT32) || (count == 1 && !is_by_channels_)) {
                    const Tile copy = is_first ? total : dense_tile(spare + line_floats(), extent);
                    gather(std::exchange(line, copy), copy, extent);
                }
                const float line_share = share(depth, z) * share(height, y);
                if (is_first) {
                    so_far = line, so_far_share = line_share;
                    continue;
                }
                const auto add = [=](int64_t row, int64_t column, int width) {
                    const Vector a = read(so_far, row, column, width);
                    const Vector b = read(line, row, column, width);
                    write(total, row, column,
                          merge == Merge::blend ? fused(b, splat(line_share), a * so_far_share)
                                                : merged<merge>(a, b),
                          width);
                };
                const bool is_dense = so_far.pitch == total.pitch && line.pitch == total.pitch;
                for_each_vector(is_dense ? Extent{1, extent.rows * extent.columns} : extent, add);
                so_far = total, so_far_share = 1;
            }
        return so_far;
    }

    template <Merge merge> Vector weight_of(Vector along_width, float area) const {
        if (merge != Merge::sum) return along_width;
        return spec_.divisor ? splat(spec_.divisor) : along_width * area;
    }

    template <Merge merge>
    [[gnu::flatten]] void sample_channels(Tile line, Tile to, const Stretch &stretch,
                                          int64_t channels, float area) const {
        for (int64_t at = 0; at < stretch.length; ++at) {
            const char *const first = line.row(stretch.firsts[at]);
            const int64_t count = stretch.counts[at], gap = stretch.gaps[at] * line.pitch;
            const Vector weight = weight_of<merge>(splat(stretch.weights[at]), area);
            for_each_vector(channels, [=](int64_t channel, int width) {
                const auto tap = [=](int64_t index) {
                    return read_adjacent(first + index * gap + 4 * channel, width);
                };
                write(to, at, channel, sampled<merge>(count, weight, tap), width);
            });
        }
    }

    template <Merge merge>
    [[gnu::flatten]] void sample_positions(Tile line, Tile to, const Stretch &stretch,
                                           int64_t channels, float area) const {
        const int64_t gap = stretch.gap, most_taps = stretch.most_taps;
        for_each_vector(stretch.length, [&](int64_t at, int width) {
            const int32_t *const firsts = stretch.firsts + at, first = firsts[0];
            const Integers offsets = load<Integers>(firsts) - first;
            const Integers counts = load<Integers>(stretch.counts + at);
            const Integers stays = load<Integers>(stretch.gaps + at) == 0;
            const Vector weight = weight_of<merge>(load(stretch.weights + at), area);
            const auto sample_by = [&](auto pick) {
                for (int64_t channel = 0; channel < channels; ++channel) {
                    const float *const row = reinterpret_cast<const float *>(line.row(channel));
                    const auto tap = [&](int64_t index) -> Vector {
                        const Vector x = pick(row + index * gap);
                        if (merge == Merge::copy) return x;
                        if (merge == Merge::blend) return index ? (stays ? pick(row) : x) : x;
                        return counts > int32_t(index) ? x : neutral<merge>();
                    };
                    write(to, channel, at, sampled<merge>(most_taps, weight, tap), width);
                }
            };
            if (any(Bits(offsets) >= 2 * lanes))
                return sample_by([=](const float *row) {
                    return from_lanes([=](int lane) { return row[firsts[lane]]; });
                });
            sample_by([=](const float *row) {
                return shuffle(load(row + first), load(row + first + lanes),
                               [=](int lane) { return offsets[lane]; });
            });
        });
    }

    // Each vector holds adjacent taps of one window.
    template <Merge merge>
    [[gnu::flatten]] void sample_windows(Tile line, Tile to, const Stretch &stretch,
                                         int64_t channels, float area) const {
        if constexpr (merge == Merge::maximum || merge == Merge::sum)
            for (int64_t at = 0; at < stretch.length; ++at) {
                const int64_t count = stretch.counts[at];
                const float divisor = weight_of<merge>(splat(stretch.weights[at]), area)[0];
                for (int64_t channel = 0; channel < channels; ++channel) {
                    const char *const first = line.at(channel, stretch.firsts[at]);
                    const auto tap = [=](int64_t index) { return load(first + 4 * lanes * index); };
                    const Vector last =
                        first_lanes(count % lanes) ? tap(count / lanes) : neutral<merge>();
                    const Vector all =
                        merged<merge>(sampled<merge>(count / lanes, splat(1), tap), last);
                    const float total = fold(all, merged<merge>);
                    write(to, channel, at, splat(merge == Merge::sum ? total / divisor : total), 1);
                }
            }
    }

    const pc_resample &spec_;
    Images result_, source_;
    Axis axes_[3];
    bool is_by_channels_;
    int threads_;
    int64_t positions_, span_, channels_; // of one piece; its span is in the source
    int64_t blocks_;                      // of channels
};

template <Merge merge> class Resample final : public Step {
  public:
    explicit Resample(const pc_resample &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override { return Resampling(spec_, frame).needs(); }
    void run(const Frame &frame, Team &team) const override {
        Resampling(spec_, frame).run<merge>(frame, team);
    }

  private:
    pc_resample spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_resample &spec) {
    switch (spec.sampling) {
    case PC_MAXIMUM: return std::make_unique<Resample<Merge::maximum>>(spec);
    case PC_AVERAGE:
    case PC_ADAPTIVE_AVERAGE: return std::make_unique<Resample<Merge::sum>>(spec);
    case PC_LINEAR: return std::make_unique<Resample<Merge::blend>>(spec);
    default: return std::make_unique<Resample<Merge::copy>>(spec);
    }
}

} // namespace primcache::PC_ISA
