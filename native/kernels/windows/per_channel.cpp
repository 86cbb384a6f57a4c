// An inference batch norm, or a PReLU. All parameters are read before any element is written.
#include <cmath>

#include "kernels/builds.hpp"
#include "kernels/images/images.hpp"

namespace primcache::PC_ISA {
namespace {

// The result as runs of adjacent elements that have one channel. Runs that are shorter than a
// vector are taken all channels at once, with each parameter repeated.
struct Runs {
    Runs(const pc_per_channel &spec, const Frame &frame) : elements(frame.nest->elements()) {
        const Shape result = frame.shape(PC_RESULT);
        const bool has_one_slope =
            spec.statistics.slot == PC_ABSENT && frame.shape(spec.weight.slot).elements() == 1;
        channels = has_one_slope ? 1 : result.sizes[1];
        length = channels == 1 ? elements : result.strides[1];
        repeats = length < lanes ? length : 1;
        padded = rounded_up(channels * repeats, 16) + 16;
    }

    int64_t elements, channels, length, repeats;
    int64_t padded; // the floats in each of the workspace's three arrays
};

class PerChannel final : public Step {
  public:
    explicit PerChannel(const pc_per_channel &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override {
        const Runs runs(spec_, frame);
        return {threads_for(runs.elements, frame.threads), 3 * runs.padded * 4};
    }

    void run(const Frame &frame, Team &team) const override {
        const Runs runs(spec_, frame);
        const int threads = threads_for(runs.elements, frame.threads);
        team.for_each(1, 1, [&](int64_t, int64_t) { work_out_parameters(frame, runs); });
        const char *const from = lined_up(frame, threads, team);
        const int64_t unit = runs.length < lanes ? runs.channels * runs.length : 16;
        team.for_each_range(pieces(runs.elements, unit), threads, [&](int64_t begin, int64_t end) {
            with_constant(spec_.dtype, [&](auto dtype) {
                const auto map = [&](auto function) {
                    apply<dtype>(function, frame, runs, from, begin * unit,
                                 std::min(end * unit, runs.elements));
                };
                if (is_prelu())
                    map([](Vector x, Vector, Vector slope, Vector) {
                        return x > 0 ? x : x * slope;
                    });
                else
                    map([](Vector x, Vector centre, Vector scale, Vector shift) {
                        return fused(x - centre, scale, shift);
                    });
            });
        });
    }

  private:
    bool is_prelu() const { return spec_.statistics.slot == PC_ABSENT; }

    // The source in the result's layout, which may take a copy into the result.
    const char *lined_up(const Frame &frame, int threads, Team &team) const {
        const int rank = frame.shape(0).rank - 2;
        if (rank < 0 || rank > 3) return frame.slots[0];
        const Images source(frame.shape(0), rank, spec_.dtype);
        const Images result(frame.shape(PC_RESULT), rank, spec_.dtype);
        if (source.lies_like(result)) return frame.slots[0];
        copy_images(frame.slots[0], source, frame.slots[PC_RESULT], result, threads, team);
        return frame.slots[PC_RESULT];
    }

    void work_out_parameters(const Frame &frame, const Runs &runs) const {
        float *const arrays = reinterpret_cast<float *>(frame.workspace);
        for_each_vector(runs.channels, [&](int64_t channel, int count) {
            const auto parameter = [&](pc_place place, int64_t first, float absent) {
                if (place.slot == PC_ABSENT) return splat(absent);
                return with_constant(spec_.parameter_dtype, [&](auto stored) {
                    return read_adjacent<stored>(frame.at(place) + first * bytes_of(stored), count);
                });
            };
            Vector centre = parameter(spec_.statistics, channel, 0);
            Vector scale = parameter(spec_.weight, channel, 1);
            Vector shift = parameter(spec_.bias, channel, 0);
            if (!is_prelu())
                scale *= 1 / sqrt(parameter(spec_.statistics, runs.channels + channel, 1) +
                                  spec_.epsilon);
            if (spec_.folds_mean) {
                // Folding costs accuracy, so it is done only where it changes which NaNs there are.
                const Integers is_finite = abs(centre * scale) < infinity;
                shift = is_finite ? shift : shift - centre * scale;
                centre = is_finite ? centre : Vector{};
            }
            float *array = arrays;
            for (const Vector &values : {centre, scale, shift}) {
                if (runs.repeats == 1) store(array + channel, values);
                for (int lane = 0; runs.repeats > 1 && lane < count; ++lane)
                    std::fill_n(array + (channel + lane) * runs.repeats, runs.repeats,
                                values[lane]);
                array += runs.padded;
            }
        });
    }

    template <pc_dtype dtype, typename Function>
    [[gnu::flatten]] static void apply(Function function, const Frame &frame, const Runs &runs,
                                       const char *from, int64_t begin, int64_t end) {
        const float *const centres = reinterpret_cast<const float *>(frame.workspace);
        const float *const scales = centres + runs.padded, *const shifts = scales + runs.padded;
        char *const to = frame.slots[PC_RESULT];
        const auto map = [=](int64_t at, int count, auto... parameters) {
            const Vector x = read_adjacent<dtype>(from + at * bytes_of(dtype), count);
            write_adjacent<dtype>(to + at * bytes_of(dtype), function(x, parameters...), count);
        };
        if (runs.length < lanes) {
            for (const int64_t period = runs.channels * runs.length; begin < end; begin += period)
                for_each_vector(period, [=](int64_t at, int count) {
                    map(begin + at, count, load(centres + at), load(scales + at),
                        load(shifts + at));
                });
            return;
        }
        int64_t channel = begin / runs.length % runs.channels;
        for (int64_t length = runs.length - begin % runs.length; begin < end;) {
            const Vector centre = splat(centres[channel]), scale = splat(scales[channel]);
            const Vector shift = splat(shifts[channel]);
            for_each_vector(std::min(length, end - begin), [=](int64_t at, int count) {
                map(begin + at, count, centre, scale, shift);
            });
            begin += std::exchange(length, runs.length);
            if (++channel == runs.channels) channel = 0;
        }
    }

    pc_per_channel spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_per_channel &spec) {
    return std::make_unique<PerChannel>(spec);
}

} // namespace primcache::PC_ISA
