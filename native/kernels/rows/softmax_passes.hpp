// softmax(x) = e^(x - max x) / sum(e^(x - max x)) and its logarithm, on tiles with float32 rows.
// The result may be the scores.
//
// Special values need no code. NaN, +inf, or nothing but -inf makes some x - max x NaN, and through
// the sum all the others.
#pragma once

#include <algorithm>

#include "kernels/formats/tiles.hpp"
#include "kernels/isa/elementary.hpp"

namespace primcache::PC_ISA {

// The most softmaxes in one tile, if they run along its rows and if along its columns.
constexpr int64_t most_rows = 64;
constexpr int64_t most_columns = 256;
// A float32 sum of this many terms is carried over to a double, so that long sums stay accurate.
constexpr int64_t terms_per_carry = 64;

inline Vector padded(Vector x, int count, float padding) {
    if (count == lanes) return x;
    return first_lanes(count) ? x : splat(padding);
}

inline float row_maximum(const Tile &scores, int64_t row, int64_t length) {
    Vector maxima = splat(-infinity);
    int64_t done = 0;
    for (; done + 4 * lanes <= length; done += 4 * lanes) {
        const auto part = [&](int which) { return read(scores, row, done + which * lanes, lanes); };
        maxima = larger(maxima, larger(larger(part(0), part(1)), larger(part(2), part(3))));
    }
    for_each_vector(length - done, [&](int64_t column, int count) {
        maxima = larger(maxima, padded(read(scores, row, done + column, count), count, -infinity));
    });
    return largest_lane(maxima);
}

// The second pass, which gives its terms of the sum and leaves in `result` what the third needs.
template <bool is_log>
Vector exponentiate(const Tile &scores, const Tile &result, int64_t row, int64_t column, int count,
                    Vector maximum) {
    const Vector shifted = read(scores, row, column, count) - maximum;
    const Vector term = flushed_exp(shifted);
    write(result, row, column, is_log ? shifted : term, count);
    return term;
}

template <bool is_log> Vector normaliser_of(Vector sum) { return is_log ? log(sum) : 1 / sum; }

template <bool is_log> Vector normalised(Vector x, Vector normaliser) {
    return is_log ? x - normaliser : x * normaliser;
}

// Takes up to `most_rows` rows. Each pass goes over all of them, so that the processor can work on
// the next row while it waits for the reduction of one.
template <bool is_log> void along_rows(Tile scores, Tile result, Extent extent) {
    float maxima[most_rows], sums[most_rows], normalisers[most_rows];
    for (int64_t row = 0; row < extent.rows; ++row)
        maxima[row] = row_maximum(scores, row, extent.columns);

    for (int64_t row = 0; row < extent.rows; ++row) {
        const Vector maximum = splat(maxima[row]);
        double sum = 0;
        for (int64_t done = 0; done < extent.columns; done += terms_per_carry * lanes) {
            Vector partial = {};
            const int64_t length = std::min(terms_per_carry * lanes, extent.columns - done);
            for_each_vector(length, [&](int64_t column, int count) {
                const Vector term =
                    exponentiate<is_log>(scores, result, row, done + column, count, maximum);
                partial += padded(term, count, 0);
            });
            sum += sum_of_lanes(partial);
        }
        sums[row] = float(sum);
    }

    for_each_vector(extent.rows, [&](int64_t row, int count) {
        const Vector sum = read_adjacent(reinterpret_cast<const char *>(sums + row), count);
        store(normalisers + row, normaliser_of<is_log>(padded(sum, count, 1)));
    });
    fill(result, extent, [&](int64_t row, int64_t column, int count) {
        return normalised<is_log>(read(result, row, column, count), splat(normalisers[row]));
    });
}

// Takes up to `most_columns` columns, each in a lane of its own.
template <bool is_log> void along_columns(Tile scores, Tile result, Extent extent) {
    constexpr int64_t rows_per_band = 4;
    alignas(64) float maxima[most_columns], partials[most_columns], normalisers[most_columns];
    double sums[most_columns];
    // Sets totals = step(totals, row, column, count) for some rows. Within a band of rows the
    // totals stay in a register, and few enough rows are open at once for the cache's ways.
    const auto accumulate = [&](float *totals, int64_t begin, int64_t end, auto step) {
        for (int64_t band = begin; band < end; band += rows_per_band)
            for_each_vector(extent.columns, [&](int64_t column, int count) {
                Vector total = load(totals + column);
                for (int64_t row = band; row < std::min(band + rows_per_band, end); ++row)
                    total = step(total, row, column, count);
                store(totals + column, total);
            });
    };

    for (int64_t column = 0; column < extent.columns; column += lanes) {
        store(maxima + column, splat(-infinity));
        store(partials + column, splat(0));
    }
    const bool carries = extent.rows > terms_per_carry;
    if (carries) std::fill_n(sums, most_columns, 0.0);
    accumulate(maxima, 0, extent.rows, [&](Vector maximum, int64_t row, int64_t column, int count) {
        return larger(maximum, read(scores, row, column, count));
    });

    for (int64_t done = 0; done < extent.rows; done += terms_per_carry) {
        if (done > 0)
            for (int64_t column = 0; column < extent.columns; ++column)
                sums[column] += std::exchange(partials[column], 0.f);
        const int64_t end = std::min(done + terms_per_carry, extent.rows);
        accumulate(partials, done, end, [&](Vector sum, int64_t row, int64_t column, int count) {
            return sum +
                   exponentiate<is_log>(scores, result, row, column, count, load(maxima + column));
        });
    }

    for (int64_t column = 0; column < extent.columns; column += lanes) {
        Vector sum = load(partials + column);
        if (carries) sum += from_lanes([&](int lane) { return float(sums[column + lane]); });
        store(normalisers + column, normaliser_of<is_log>(sum));
    }
    fill(result, extent, [&](int64_t row, int64_t column, int count) {
        return normalised<is_log>(read(result, row, column, count), load(normalisers + column));
    });
}

} // namespace primcache::PC_ISA
