// The inner loops of a depthwise convolution: a few neighbouring outputs by one vector of channels.
#pragma once

#include "kernels/products/loops.hpp"

namespace primcache::PC_ISA {

// Their sums leave 16 registers enough for a line of 7 weights.
constexpr int neighbours = 7;

// Outputs that follow one another in a line, by a range of channels.
struct Sweep {
    // For each line of taps, where each position under it is. Padding points to zeros.
    const char *const *positions;
    int64_t lines, line_pitch;
    int64_t length;
    int64_t channel, channels; // the first, and how many
    const char *weights;       // float32 panels, from channel 0 on
    int64_t panel_bytes;
    Ending ending; // of the first output and channel
};

// A line has `taps` adjacent taps, and a group has `members` channels.
template <int taps, int stride, int members, bool is_partial>
[[gnu::always_inline]] inline void add_windows(const Sweep &sweep, int64_t first, int64_t channel,
                                               int count, Vector (&sums)[neighbours]) {
    const char *weights =
        sweep.weights + channel / panel_columns * sweep.panel_bytes + channel % panel_columns * 4;
    const char *const *positions = sweep.positions + first * stride;
    for (int64_t line = sweep.lines; line > 0; --line) {
        unrolled<members>([&](int member) {
            Vector factors[taps];
            unrolled<taps>(
                [&](int tap) { factors[tap] = load(weights + (tap * members + member) * 64); });
            // Or else GCC keeps one member's inputs for the next, in registers that the sums need.
            if (members > 1) asm("" : "+r"(positions));
            unrolled<(neighbours - 1) * stride + taps>([&](int x) {
                const char *const from = positions[x] + 4 * channel;
                Vector input = is_partial ? load_first(from, count) : load(from);
                if (is_partial) input = first_lanes(count) ? input : Vector{};
                if (members == lanes)
                    input = splat(load<float>(from + 4 * member));
                else if (members > 1)
                    input = shuffle(input, input,
                                    [=](int lane) { return lane / members * members + member; });
#if defined(__AVX512F__) || PC_LANES == 8
                if (taps > 1) asm("" : "+v"(input)); // loaded once, and not by each product
#endif
                unrolled<taps>([&](int tap) {
                    const int output = (x - tap) / stride;
                    if (x >= tap && (x - tap) % stride == 0 && output < neighbours)
                        sums[output] = Widening<PC_FLOAT32>::add(sums[output], input, factors[tap]);
                });
            });
        });
        weights += taps * members * line_bytes;
        positions += sweep.line_pitch;
    }
}

template <int taps, int stride, int members>
[[gnu::flatten]] void sweep_groups(const Sweep &given) {
    const Sweep sweep = given; // which no store can be taken to change
    for (int64_t first = 0; first < sweep.length; first += neighbours) {
        const int rows = int(std::min<int64_t>(neighbours, sweep.length - first));
        const auto one_vector = [&](int64_t at, int count, auto is_partial) {
            Vector sums[neighbours] = {};
            add_windows<taps, stride, members, is_partial>(sweep, first, sweep.channel + at, count,
                                                           sums);
            Vector totals[neighbours]; // or else GCC keeps the sums in memory all along
            unrolled<neighbours>([&](int row) { totals[row] = sums[row]; });
            sweep.ending.write(first, rows, at, count, totals);
        };
        int64_t at = 0;
        for (; at + lanes <= sweep.channels; at += lanes) one_vector(at, lanes, std::false_type());
        if (at < sweep.channels)
            one_vector(at, int(sweep.channels & (lanes - 1)), std::true_type());
    }
}

// Adds up all the channels, for one output.
[[gnu::flatten]] inline void sweep_one_output(const Sweep &given) {
    const Sweep sweep = given;
    for (int64_t first = 0; first < sweep.length; first += neighbours) {
        Vector totals[neighbours] = {};
        for_each_vector(sweep.channels, [&](int64_t channel, int count) {
            Vector sums[neighbours] = {};
            if (count == lanes)
                add_windows<1, 1, 1, false>(sweep, first, channel, count, sums);
            else
                add_windows<1, 1, 1, true>(sweep, first, channel, count, sums);
            unrolled<neighbours>([&](int row) { totals[row] += sums[row]; });
        });
        Vector outputs[neighbours];
        unrolled<neighbours>([&](int row) { outputs[row] = splat(sum_of_lanes(totals[row])); });
        sweep.ending.write(first, int(std::min<int64_t>(neighbours, sweep.length - first)), 0, 1,
                           outputs);
    }
}

} // namespace primcache::PC_ISA
