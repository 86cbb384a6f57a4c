// A strip is up to three vectors of queries, each query in a lane of its own. Its features, scores
// and sums are stored transposed, a row of lanes for each feature or key. So the softmax reduces
// across no lanes, and both products broadcast keys and values from where they lie.
#pragma once

#include <algorithm>

#include "kernels/attention/heads.hpp"

namespace primcache::PC_ISA {

constexpr int most_strip_vectors = 3;
constexpr int64_t most_strip_queries = most_strip_vectors * lanes;
constexpr int64_t block_keys = 128;

struct Strip {
    Head head;
    Span queries;
    float *features; // of the queries, scaled
    float *sums;     // of the weighted values
    Vector maxima[most_strip_vectors], totals[most_strip_vectors];
    bool has_sums;

    int vectors() const { return int(whole_vectors(queries.size()) / lanes); }
};

// Calls put(column, vector, x) with each column of `extent`, where lane i of x is from row
// vector * lanes + i. Rows past the last repeat it.
template <typename Read, typename Put> void for_each_column(Extent extent, Read read, Put put) {
    for (int64_t row = 0; row < extent.rows; row += lanes)
        for_each_vector(extent.columns, [&](int64_t column, int count) {
            Vector square[lanes];
#pragma GCC unroll 16
            for (int lane = 0; lane < lanes; ++lane)
                square[lane] = read(std::min(row + lane, extent.rows - 1), column, count);
            transpose(square);
#pragma GCC unroll 16
            for (int lane = 0; lane < lanes; ++lane)
                if (lane < count) put(column + lane, row / lanes, square[lane]);
        });
}

// Of the matrix whose element (i, k) is at data + i * across + k * along, in floats.
struct Scalars {
    const float *data;
    int64_t across, along;
};

template <int rows, int vectors, typename Put>
[[gnu::always_inline]] inline void multiply_rows(Scalars left, const float *right, int64_t inner,
                                                 int64_t first, Put put) {
    Vector sums[rows][vectors] = {};
    const float *scalars = left.data + first * left.across;
#pragma GCC unroll 4
    for (int64_t k = 0; k < inner; ++k, scalars += left.along, right += vectors * lanes) {
        Vector factors[vectors];
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) factors[v] = load(right + v * lanes);
#pragma GCC unroll 8
        for (int row = 0; row < rows; ++row) {
            const Vector scalar = splat(scalars[row * left.across]);
#pragma GCC unroll 4
            for (int v = 0; v < vectors; ++v)
                sums[row][v] = fused(scalar, factors[v], sums[row][v]);
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < rows; ++row)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) put(first + row, v, sums[row][v]);
}

// Calls put(i, vector, sum over k of left(i, k) * right[k][vector]) for each i below `count`.
template <int vectors, typename Put>
[[gnu::always_inline]] inline void multiply(Scalars left, const float *right, int64_t count,
                                            int64_t inner, Put put) {
    // As many sums as leave room for the factors, in 16 vector registers or in 32.
    constexpr int rows = lanes == 16 || vectors == 1 ? 8 : vectors == 2 ? 6 : 4;
    int64_t done = 0;
    // Two steps of four rows keep the processor busier than one of six and one of two.
    for (; count - done >= rows && (rows != 6 || count - done != 8); done += rows)
        multiply_rows<rows, vectors>(left, right, inner, done, put);
    if constexpr (rows > 4)
        for (; count - done >= 4; done += 4)
            multiply_rows<4, vectors>(left, right, inner, done, put);
    for (; done < count; ++done) multiply_rows<1, vectors>(left, right, inner, done, put);
}

// Keys and values have float32 rows, and `count` of them.
template <int vectors>
[[gnu::noinline]] void score(const Strip &strip, Tile keys, int64_t count, int64_t width,
                             float *scores) {
    const Scalars left{reinterpret_cast<const float *>(keys.data), keys.pitch / 4, 1};
    multiply<vectors>(left, strip.features, count, width, [=](int64_t key, int v, Vector sum) {
        store(scores + (key * vectors + v) * lanes, sum);
    });
}

// Turns scores into weights, and gives the factors by which the earlier ones have shrunk.
template <int vectors>
[[gnu::noinline]] void weigh(Strip &strip, float *scores, int64_t count, Vector *shrinkage) {
    Vector maxima[vectors], others[vectors], totals[vectors] = {};
    const auto at = [=](int64_t key, int v) { return scores + (key * vectors + v) * lanes; };
    for (int v = 0; v < vectors; ++v) maxima[v] = others[v] = strip.maxima[v];
    for (int64_t key = 0; key < count; key += 2)
        for (int v = 0; v < vectors; ++v) {
            maxima[v] = larger(maxima[v], load(at(key, v)));
            others[v] = larger(others[v], load(at(std::min(key + 1, count - 1), v)));
        }
    for (int v = 0; v < vectors; ++v) maxima[v] = larger(maxima[v], others[v]);
    for (int64_t key = 0; key < count; ++key)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) {
            const Vector weight = flushed_exp(load(at(key, v)) - maxima[v]);
            store(at(key, v), weight);
            totals[v] += weight;
        }
    for (int v = 0; v < vectors; ++v) {
        shrinkage[v] = flushed_exp(strip.maxima[v] - maxima[v]);
        strip.totals[v] = fused(strip.totals[v], shrinkage[v], totals[v]);
        strip.maxima[v] = maxima[v];
    }
}

template <int vectors>
[[gnu::noinline]] void add_values(Strip &strip, Tile values, int64_t count, int64_t width,
                                  const float *weights, const Vector *shrinkage) {
    const Scalars left{reinterpret_cast<const float *>(values.data), 1, values.pitch / 4};
    float *const sums = strip.sums;
    const bool has_sums = std::exchange(strip.has_sums, true);
    multiply<vectors>(left, weights, width, count, [=](int64_t feature, int v, Vector sum) {
        float *const to = sums + (feature * vectors + v) * lanes;
        store(to, has_sums ? fused(load(to), shrinkage[v], sum) : sum);
    });
}

// What a mask does to a strip's scores in one block of keys.
struct Visibility {
    Span seen;    // it hides every key outside from every query
    Span changed; // it leaves the scores of the seen keys outside as they are
};

template <typename Storage>
Visibility visibility_by_bits(const Tile &mask, Extent extent, Storage hidden) {
    constexpr bool is_boolean = sizeof(Storage) == 1;
    Storage seen[block_keys] = {}, changed[block_keys] = {};
    for (int64_t row = 0; row < (mask.pitch ? extent.rows : 1); ++row) {
        const char *const entries = mask.row(row);
        for (int64_t key = 0; key < extent.columns; ++key) {
            const auto entry = load<Storage>(entries + key * sizeof(Storage));
            seen[key] |= entry ^ hidden;
            changed[key] |= is_boolean ? Storage(entry == 0) : entry;
        }
    }
    const auto trimmed = [](Span span, const Storage *marks) {
        while (span.size() && !marks[span.begin]) ++span.begin;
        while (span.size() && !marks[span.end - 1]) --span.end;
        return span;
    };
    const Span visible = trimmed({0, extent.columns}, seen);
    return {visible, trimmed(visible, changed)};
}

inline Visibility visibility_of(const Tile &mask, Extent extent) {
    const Span all{0, extent.columns};
    if (mask.stride != bytes_of(mask.dtype)) return {all, all};
    switch (mask.dtype) {
    case PC_BOOL: return visibility_by_bits<uint8_t>(mask, extent, 0);
    case PC_BFLOAT16: return visibility_by_bits<uint16_t>(mask, extent, 0xff80);
    case PC_FLOAT16: return visibility_by_bits<uint16_t>(mask, extent, 0xfc00);
    default: return visibility_by_bits<uint32_t>(mask, extent, 0xff800000);
    }
}

[[gnu::flatten, gnu::noinline]] inline void add_mask(Tile mask, Extent extent, float *scores) {
    const int64_t pitch = whole_vectors(extent.rows);
    with_addends(mask, [&](auto addend) {
        for_each_column(extent, addend, [&](int64_t key, int64_t v, Vector x) {
            float *const to = scores + key * pitch + v * lanes;
            store(to, load(to) + x);
        });
    });
}

// Hides from each query the keys that come after it.
inline void hide_later_keys(Span queries, Span keys, float *scores) {
    const int64_t pitch = whole_vectors(queries.size());
    for (int64_t key = std::max(keys.begin, queries.begin + 1); key < keys.end; ++key)
        for (int64_t lane = 0; lane < key - queries.begin; lane += lanes) {
            float *const to = scores + (key - keys.begin) * pitch + lane;
            const Integers is_hidden = first_lanes(int(key - queries.begin - lane));
            store(to, load(to) + (is_hidden ? splat(-infinity) : Vector{}));
        }
}

} // namespace primcache::PC_ISA
