// The mean and variance of a row, with an error that doesn't grow with the row's length.
#pragma once

#include <algorithm>

#include "kernels/formats/elements.hpp"

namespace primcache::PC_ISA {

// A lane adds up only a few terms in float32, and then hands its sum on to a double.
constexpr int chains = 4, terms_in_a_chain = 8;

struct Sums {
    double deviations = 0;
    double squares = 0;
};

template <pc_dtype dtype> Sums sums_around(float centre, const char *row, int64_t length) {
    constexpr int64_t step = chains * lanes, block = terms_in_a_chain * step;
    Sums sums;
    for (int64_t first = 0; first < length; first += block) {
        Vector deviations[chains] = {}, squares[chains] = {};
        const auto add = [&](int chain, Vector deviation) {
            deviations[chain] += deviation;
            squares[chain] += deviation * deviation;
        };
        const auto read = [&](int64_t at, int count) {
            return read_adjacent<dtype>(row + at * bytes_of(dtype), count) - centre;
        };
        const int64_t end = std::min(first + block, length);
        int64_t at = first;
        for (; at + step <= end; at += step)
#pragma GCC unroll chains
            for (int chain = 0; chain < chains; ++chain)
                add(chain, read(at + chain * lanes, lanes));
        for_each_vector(end - at, [&](int64_t index, int count) {
            add(0, first_lanes(count) ? read(at + index, count) : Vector{});
        });
        const auto total = [](const Vector(&parts)[chains]) {
            return sum_of_lanes((parts[0] + parts[1]) + (parts[2] + parts[3]));
        };
        sums.deviations += total(deviations);
        sums.squares += total(squares);
    }
    return sums;
}

// The mean is `centre + shift`, which float32 can hold only in two parts.
struct RowMoments {
    float centre;
    float shift;
    double variance;
};

template <pc_dtype dtype> RowMoments moments_of(const char *row, int64_t length) {
    const float centre = sums_around<dtype>(0, row, length).deviations / length;
    // The second pass also finds by how much the first was off.
    const Sums sums = sums_around<dtype>(centre, row, length);
    const double shift = sums.deviations / length;
    return {centre, float(shift), std::max(sums.squares / length - shift * shift, 0.0)};
}

} // namespace primcache::PC_ISA
