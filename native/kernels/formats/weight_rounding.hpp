// How the columns of a weight become int8.
//
// An input whose weights hardly differ between columns tends to be one that a model makes huge: in
// GPT-2's last layer, a few are hundreds of times the rest. Such an input multiplies the rounding
// error of its weights, which no rotation changes. So the rounding of each block spares its steady
// input, if it has one. That takes no data but the weights.
#pragma once

#include <cmath>

#include "kernels/formats/quantize.hpp"
#include "kernels/formats/rotation.hpp"

namespace primcache::PC_ISA {

constexpr int no_input = -1;

// The input whose variance over a sample of the columns is least, if that is under a sixteenth of
// the mean. Each row of `block` is a column, and has up to rotation_size inputs.
inline int steady_input(Tile block, Extent extent) {
    constexpr int64_t samples = 64;
    if (extent.rows < samples) return no_input;
    float sample[samples][rotation_size] = {};
    block.pitch *= extent.rows / samples;
    gather(block, dense_tile(sample, {samples, rotation_size}), {samples, extent.columns});

    double sums[rotation_size] = {}, squares[rotation_size] = {};
    int count = 0;
    for (const auto &column : sample) {
        Vector zero_if_finite = {};
        for (int at = 0; at < rotation_size; at += lanes) zero_if_finite += load(column + at) * 0;
        if (any(zero_if_finite != 0)) continue;
        ++count;
        for (int at = 0; at < rotation_size; ++at) {
            sums[at] += column[at];
            squares[at] += double(column[at]) * column[at];
        }
    }
    const auto spread = [&](int at) { return count * squares[at] - sums[at] * sums[at]; };
    int least = 0;
    double total = 0;
    for (int at = 0; at < extent.columns; ++at) {
        total += spread(at);
        if (spread(at) < spread(least)) least = at;
    }
    return 16 * extent.columns * spread(least) < total ? least : no_input;
}

// Rounds a rotated block to whole numbers whose errors nearly cancel for one input, by rounding
// the few values that are nearest to a tie the other way. The errors' 2-norm stays within that of
// half a step each, and weights and pairs within the limits of quantize_column.
inline void round_sparing(int input, float *block) {
    const auto sign = [&](int at) { return __builtin_parity(at & input) ? -1.f : 1.f; };
    float errors[rotation_size]; // each with the sign that it has when rotated back to the input
    float sum = 0, squares = 0;
    for (int at = 0; at < rotation_size; ++at) {
        const float nearest = block[at] + rounder - rounder;
        errors[at] = (nearest - block[at]) * sign(at);
        block[at] = nearest;
        sum += errors[at];
        squares += errors[at] * errors[at];
    }
    const float direction = sum < 0 ? -1 : 1;
    for (float excess = sum * direction; excess > 0.5f;) {
        int worst = 0;
        for (int at = 1; at < rotation_size; ++at)
            if (errors[at] * direction > errors[worst] * direction) worst = at;
        const float error = errors[worst] * direction,
                    other = block[worst] - direction * sign(worst);
        squares += 1 - 2 * error;
        if (error <= 0 || squares > rotation_size / 4) return;
        errors[worst] = 0;
        if (std::fabs(other) > 127 || std::fabs(other + block[worst ^ 1]) > 128) continue;
        block[worst] = other;
        --excess;
    }
}

// Replaces a column's floats, which have room to be rotated, by as many int8 at their start.
// `steady` has the steady_input of each block.
//
// AVX2 adds two adjacent products in 16 bits, and saturates. Inputs are between 0 and 255, so that
// can't happen if neither weight nor their sum exceeds 128. The scale brings the largest of those
// to 127, and rounding adds at most 1. This costs half a bit, where 7-bit weights would cost a
// whole.
inline Scale quantize_column(float *column, int64_t inner, const int8_t *steady) {
    char *const bytes = reinterpret_cast<char *>(column);
    const int64_t length = rotated_size(inner);
    const auto [low, high, exponent] = rotate_row(bytes, PC_FLOAT32, inner, column);
    if (!(high > low)) {
        std::fill_n(bytes, length, 0);
        return {std::fabs(high), 0, 0};
    }
    Vector largest = splat(std::max(-low, high));
    for (int64_t at = 0; at < length; at += lanes) {
        const Vector x = load(column + at);
        largest = larger(largest, abs(x + shuffle(x, x, [](int lane) { return lane ^ 1; })));
    }
    const float factor = largest_lane(largest) / 127, inverse = 1 / factor;
    for (int64_t first = 0; first < length; first += rotation_size) {
        const int64_t end = first + rotation_size;
        for (int64_t at = first; at < end; at += lanes)
            store(column + at, load(column + at) * inverse);
        if (const int input = steady[first / rotation_size]; input != no_input)
            round_sparing(input, column + first);
        for (int64_t at = first; at < end; at += lanes)
            store_8_bits(bytes + at, nearest_integers(load(column + at)) & 0xff);
    }
    return {factor, int16_t(exponent), 0};
}

} // namespace primcache::PC_ISA
