// The positions of a padded batch that a call must compute.
#pragma once

#include <cstring>
#include <vector>

#include "runtime/team.hpp"

namespace primcache {

struct Span {
    int64_t begin, end;

    int64_t size() const { return end - begin; }
};

struct Kept {
    // `flags` is dense, batch by length, and keeps something of each sequence.
    Kept(const char *flags, int64_t batch, int64_t length) : length(length), spans(batch) {
        for (int64_t row = 0; row < batch * length; ++row) {
            (flags[row] ? rows : skipped).push_back(row);
            Span &span = spans[row / length];
            if (flags[row]) span = {span.end ? span.begin : row % length, row % length + 1};
        }
    }

    // Gives the skipped rows of a dense result the values of their sequence's first kept one. Zeros
    // would be no safe filler: normalising one gives NaN, which no mask hides.
    void fill_skipped(char *result, int64_t row_bytes, int threads, Team &team) const {
        team.for_each_range(skipped.size(), threads, [&](int64_t begin, int64_t end) {
            for (; begin < end; ++begin) {
                const int64_t row = skipped[begin], sequence = row / length;
                const int64_t first = sequence * length + spans[sequence].begin;
                std::memcpy(result + row * row_bytes, result + first * row_bytes, row_bytes);
            }
        });
    }

    int64_t length;
    std::vector<int64_t> rows, skipped; // counted through the batch
    std::vector<Span> spans; // of each sequence, from its first kept position to its last
};

} // namespace primcache
