// Group normalisation. Each piece of a group that fits the cache is summed about a pivot near its
// mean, and the pieces are merged in double precision. So a mean far from zero costs no accuracy.
// The pivot is the mean of a piece's start, and if that proves poor, the piece is summed again.
#include <cmath>
#include <numeric>

#include "kernels/builds.hpp"
#include "kernels/formats/tiles.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int64_t piece_elements = 2048; // of a channels-first group
// A slab is some positions of a channels-last image, and a band those that are summed in registers.
constexpr int64_t slab_elements = 32768, least_slab_rows = 32, most_slab_rows = 256, band_rows = 4;

struct Moments {
    double count = 0, mean = 0, squares = 0; // the squares are of the distances from the mean

    static Moments about(double pivot, double count, double sum, double squares) {
        return {count, pivot + sum / count, squares - sum * sum / count};
    }

    // Otherwise cancellation has cost the squares more than a bit.
    bool is_near(double pivot) const { return (mean - pivot) * (mean - pivot) * count <= squares; }

    void merge(const Moments &other) {
        const double distance = other.mean - mean, share = other.count / (count + other.count);
        squares += other.squares + distance * distance * count * share;
        mean += distance * share;
        count += other.count;
    }
};

// A channel's result is (x - centre) * scale + shift.
struct Line {
    float centre, scale, shift;
};

template <pc_dtype dtype> Moments moments_about(float pivot, const char *from, int64_t length) {
    Vector sums[4] = {}, squares[4] = {};
    const auto add = [&](int part, Vector x) {
        sums[part] += x;
        squares[part] = fused(x, x, squares[part]);
    };
    int64_t done = 0;
    for (; done + 4 * lanes <= length; done += 4 * lanes)
        for (int part = 0; part < 4; ++part)
            add(part, Format<dtype>::read(from + (done + part * lanes) * bytes_of(dtype)) - pivot);
    for_each_vector(length - done, [&](int64_t at, int count) {
        const Vector x = read_adjacent<dtype>(from + (done + at) * bytes_of(dtype), count);
        add(0, first_lanes(count) ? x - pivot : Vector{});
    });
    const auto total = [](Vector(&x)[4]) { return sum_of_lanes((x[0] + x[1]) + (x[2] + x[3])); };
    return Moments::about(pivot, length, total(sums), total(squares));
}

template <pc_dtype dtype> Moments moments_of(const char *from, int64_t length) {
    const int count = int(std::min<int64_t>(length, lanes));
    const Vector start = read_adjacent<dtype>(from, count);
    const float pivot = sum_of_lanes(first_lanes(count) ? start : Vector{}) / float(count);
    const Moments moments = moments_about<dtype>(pivot, from, length);
    if (moments.is_near(pivot)) return moments;
    return moments_about<dtype>(float(moments.mean), from, length);
}

// One call's division of the work.
template <pc_dtype dtype> class Normalisation {
  public:
    Normalisation(const pc_group_norm &spec, const Frame &frame)
        : spec_(spec), images_(frame.shape(0).sizes[0]), channels_(frame.shape(0).sizes[1]),
          positions_(frame.nest->elements() / images_ / channels_),
          members_(channels_ / spec.groups),
          threads_(threads_for(frame.nest->elements(), frame.threads)),
          slab_rows_(std::clamp(slab_elements / channels_, least_slab_rows, most_slab_rows)),
          slabs_(pieces(positions_, slab_rows_)), padded_(rounded_up(channels_, 16)) {}

    Needs needs() const {
        const int64_t moments_bytes = images_ * slabs_ * spec_.groups * sizeof(Moments);
        return {threads_, spec_.is_channels_last ? arrays_bytes() + moments_bytes : 0};
    }

    void run(const Frame &frame, Team &team) const {
        const int thread = team.worker(threads_);
        if (!spec_.is_channels_last)
            return team.for_each_range(images_ * spec_.groups, threads_,
                                       [&](int64_t begin, int64_t end) {
                                           frame.repair_unless(run_groups(frame, begin, end));
                                       });
        team.for_each_range(images_ * slabs_, threads_, [&](int64_t begin, int64_t end) {
            for (; begin < end; ++begin) measure_slab(frame, begin, thread);
        });
        team.for_each_range(images_ * slabs_, threads_, [&](int64_t begin, int64_t end) {
            frame.repair_unless(write_slabs(frame, begin, end, thread));
        });
    }

  private:
    static constexpr int64_t bytes = bytes_of(dtype);

    // Calls put(channel, line) for a group's channels. False if eager may meet NaN or overflow,
    // where its answer depends on the layout.
    template <typename Put>
    bool for_each_line(const Frame &frame, int64_t group, const Moments &moments, Put put) const {
        const auto parameter = [&](pc_place place, int64_t channel, float absent) {
            if (place.slot == PC_ABSENT) return absent;
            return with_constant(spec_.parameter_dtype, [&](auto stored) {
                return read_repeated<stored>(frame.at(place) + channel * bytes_of(stored))[0];
            });
        };
        const double variance = std::max(moments.squares, 0.0) / moments.count;
        const double factor = 1 / std::sqrt(variance + spec_.epsilon);
        const float centre = float(moments.mean);
        bool is_plain = moments.squares + moments.mean * moments.mean * moments.count < 0x1p120;
        for (int64_t channel = group * members_; channel < (group + 1) * members_; ++channel) {
            const double scale = factor * parameter(spec_.weight, channel, 1);
            const double shift =
                parameter(spec_.bias, channel, 0) - (moments.mean - centre) * scale;
            is_plain &= std::abs(scale) + std::abs(shift) < 0x1p60;
            put(channel, Line{centre, float(scale), float(shift)});
        }
        return is_plain;
    }

    [[gnu::flatten]] bool run_groups(const Frame &frame, int64_t begin, int64_t end) const {
        const int64_t positions = positions_, length = members_ * positions;
        bool is_plain = true;
        for (int64_t at = begin; at < end; ++at) {
            const char *from = frame.slots[0] + at * length * bytes;
            char *to = frame.slots[PC_RESULT] + at * length * bytes;
            Moments moments;
            for (int64_t done = 0; done < length; done += piece_elements)
                moments.merge(moments_of<dtype>(from + done * bytes,
                                                std::min(piece_elements, length - done)));
            is_plain &= for_each_line(frame, at % spec_.groups, moments, [&](int64_t, Line line) {
                for_each_vector(positions, [=](int64_t column, int count) {
                    const Vector x = read_adjacent<dtype>(from + column * bytes, count);
                    const Vector y = fused(x - line.centre, splat(line.scale), splat(line.shift));
                    write_adjacent<dtype>(to + column * bytes, y, count);
                });
                from += positions * bytes;
                to += positions * bytes;
            });
        }
        return is_plain;
    }

    // The workspace has three arrays of channels for each thread, then each slab's moments by
    // group.
    int64_t arrays_bytes() const { return threads_ * 3 * padded_ * 4; }
    float *arrays_of(const Frame &frame, int thread) const {
        return reinterpret_cast<float *>(frame.workspace) + thread * 3 * padded_;
    }
    Moments *moments_at(const Frame &frame, int64_t slab) const {
        return reinterpret_cast<Moments *>(frame.workspace + arrays_bytes()) + slab * spec_.groups;
    }

    int64_t rows_in(int64_t slab) const {
        return std::min(slab_rows_, positions_ - slab % slabs_ * slab_rows_);
    }
    int64_t offset_of(int64_t slab) const {
        const int64_t row = slab / slabs_ * positions_ + slab % slabs_ * slab_rows_;
        return row * channels_ * bytes;
    }

    void measure_slab(const Frame &frame, int64_t slab, int thread) const {
        const char *const from = frame.slots[0] + offset_of(slab);
        float *const pivots = arrays_of(frame, thread);
        Moments *const moments = moments_at(frame, slab);
        const int64_t rows = rows_in(slab);
        std::fill_n(pivots, padded_, 0.f);
        measure_rows(from, std::min(rows, band_rows), pivots, moments);
        for (int attempt = 0; attempt < 2; ++attempt) {
            // One pivot for a whole group lets its channels' sums simply be added.
            for (int64_t group = 0; group < spec_.groups; ++group)
                std::fill_n(pivots + group * members_, members_, float(moments[group].mean));
            if (measure_rows(from, rows, pivots, moments)) return;
        }
    }

    // False if a pivot was poor. The two arrays after `pivots` are overwritten.
    [[gnu::flatten, gnu::noinline]] bool measure_rows(const char *from, int64_t rows, float *pivots,
                                                      Moments *moments) const {
        const int64_t channels = channels_, pitch = channels * bytes;
        float *const sums = pivots + padded_, *const squares = sums + padded_;
        std::fill_n(sums, 2 * padded_, 0.f);
        const auto add_band = [=](const char *band, int64_t height) {
            for_each_vector(channels, [=](int64_t channel, int count) {
                const Vector pivot = load(pivots + channel);
                Vector sum = {}, square = {};
                for (int64_t row = 0; row < height; ++row) {
                    const char *const at = band + row * pitch + channel * bytes;
                    const Vector x = read_adjacent<dtype>(at, count) - pivot;
                    sum += x;
                    square = fused(x, x, square);
                }
                store(sums + channel, load(sums + channel) + sum);
                store(squares + channel, load(squares + channel) + square);
            });
        };
        int64_t done = 0;
        for (; done + band_rows <= rows; done += band_rows)
            add_band(from + done * pitch, band_rows);
        if (done < rows) add_band(from + done * pitch, rows - done);

        bool are_near = true;
        for (int64_t group = 0; group < spec_.groups; ++group) {
            const int64_t first = group * members_;
            const auto total = [&](const float *values) {
                return std::accumulate(values + first, values + first + members_, 0.0);
            };
            moments[group] =
                Moments::about(pivots[first], double(rows) * members_, total(sums), total(squares));
            are_near &= moments[group].is_near(pivots[first]);
        }
        return are_near;
    }

    [[gnu::flatten]] bool write_slabs(const Frame &frame, int64_t begin, int64_t end,
                                      int thread) const {
        float *const centres = arrays_of(frame, thread);
        float *const scales = centres + padded_, *const shifts = scales + padded_;
        const int64_t channels = channels_;
        bool is_plain = true;
        for (int64_t slab = begin; slab < end; ++slab) {
            const bool starts_image = slab == begin || slab % slabs_ == 0;
            for (int64_t group = 0; starts_image && group < spec_.groups; ++group) {
                Moments moments;
                for (int64_t part = 0; part < slabs_; ++part)
                    moments.merge(moments_at(frame, slab / slabs_ * slabs_ + part)[group]);
                is_plain &= for_each_line(frame, group, moments, [&](int64_t channel, Line line) {
                    centres[channel] = line.centre;
                    scales[channel] = line.scale;
                    shifts[channel] = line.shift;
                });
            }
            const char *const from = frame.slots[0] + offset_of(slab);
            char *const to = frame.slots[PC_RESULT] + offset_of(slab);
            for_each_vector({rows_in(slab), channels}, [=](int64_t row, int64_t channel,
                                                           int count) {
                const int64_t at = (row * channels + channel) * bytes;
                const Vector x = read_adjacent<dtype>(from + at, count) - load(centres + channel);
                const Vector y = fused(x, load(scales + channel), load(shifts + channel));
                write_adjacent<dtype>(to + at, y, count);
            });
        }
        return is_plain;
    }

    const pc_group_norm &spec_;
    int64_t images_, channels_, positions_;
    int64_t members_; // the channels of one group
    int threads_;
    int64_t slab_rows_, slabs_; // of one image
    int64_t padded_;            // the channels, up to whole cache lines of floats
};

template <pc_dtype dtype> class GroupNorm final : public Step {
  public:
    explicit GroupNorm(const pc_group_norm &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override {
        return Normalisation<dtype>(spec_, frame).needs();
    }
    void run(const Frame &frame, Team &team) const override {
        Normalisation<dtype>(spec_, frame).run(frame, team);
    }

  private:
    pc_group_norm spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_group_norm &spec) {
    return with_constant(spec.dtype, [&](auto dtype) -> std::unique_ptr<Step> {
        return std::make_unique<GroupNorm<dtype>>(spec);
    });
}

} // namespace primcache::PC_ISA
