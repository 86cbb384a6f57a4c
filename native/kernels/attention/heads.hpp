// What attention's two methods share: the operands of one head, and the online softmax's constants.
//
// With NaN, infinities or overflow, eager's answer depends on which of its kernels runs and on that
// one's block sizes. So the methods only notice such values, and ask for a repair.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/formats/tiles.hpp"
#include "kernels/isa/elementary.hpp"
#include "runtime/step.hpp"

namespace primcache::PC_ISA {

// A row's running maximum starts here and not at minus infinity, so that a hidden key's weight is
// e^-inf = 0 even before the row has met any other.
constexpr float lowest_score = -FLT_MAX;

// Each has a row for each position. The mask's columns are the keys, and its data may be null.
struct Head {
    Tile query, key, value, mask, result;
    int64_t queries, keys;
};

// One call's operands.
class Heads {
  public:
    Heads(const pc_attention &spec, const Frame &frame)
        : spec(spec), frame_(frame), result_(frame.shape(PC_RESULT)), outer_(result_.rank - 2) {
        const Shape key = frame.shape(key_slot), value = frame.shape(value_slot);
        queries = result_.sizes[outer_];
        value_width = result_.sizes[outer_ + 1];
        keys = key.sizes[key.rank - 2];
        width = key.sizes[key.rank - 1];
        for (int dim = 0; dim < outer_; ++dim) count *= result_.sizes[dim];
        const auto heads_of = [](const Shape &shape) {
            return shape.rank < 3 || shape.strides[shape.rank - 3] == 0
                       ? 1
                       : shape.sizes[shape.rank - 3];
        };
        if (outer_ > 0)
            group = result_.sizes[outer_ - 1] / std::max(heads_of(key), heads_of(value));
        skips_padding_ = frame.kept && keys == queries;
    }

    // Of a padded batch, it has only the span that the sequence keeps.
    Head at(int64_t number) const {
        const Span span = span_of(number);
        const int64_t first = span.begin;
        const Tile mask = tile(mask_slot, spec.mask_dtype, number);
        const auto rows = [&](int slot) { return tile(slot, spec.dtype, number).corner(first, 0); };
        return {rows(query_slot),
                rows(key_slot),
                rows(value_slot),
                mask.data ? mask.corner(first, first) : mask,
                rows(PC_RESULT),
                span.size(),
                skips_padding_ ? span.size() : keys};
    }

    // Writes zeros for the queries that `at` leaves out.
    void fill_skipped(int threads, Team &team) const {
        team.for_each_range(skips_padding_ ? count : 0, threads, [&](int64_t number, int64_t end) {
            for (; number < end; ++number) {
                const Tile result = tile(PC_RESULT, spec.dtype, number);
                const Span span = span_of(number);
                for (int64_t row = 0; row < queries; ++row)
                    if (row < span.begin || row >= span.end)
                        std::memset(result.row(row), 0, value_width * bytes_of(spec.dtype));
            }
        });
    }

    // One, for fewer multiplications than `least`.
    int threads(int64_t least) const {
        return double(count) * queries * keys * (width + value_width) < least ? 1 : frame_.threads;
    }

    const pc_attention &spec;
    int64_t queries, keys, width, value_width;
    int64_t count = 1;
    int64_t group = 1; // this many heads in a row have the same keys and values

  private:
    static constexpr int query_slot = 0, key_slot = 1, value_slot = 2, mask_slot = 3;

    Span span_of(int64_t number) const {
        return skips_padding_ ? frame_.kept->spans[number / (count / result_.sizes[0])]
                              : Span{0, queries};
    }

    Tile tile(int slot, pc_dtype dtype, int64_t number) const {
        const Shape shape = frame_.shape(slot);
        if (!shape.is_tensor()) return {};
        const int missing = result_.rank - shape.rank;
        int64_t offset = 0;
        for (int dim = outer_ - 1; dim >= missing; number /= result_.sizes[dim--]) {
            const int64_t size = shape.sizes[dim - missing], index = number % result_.sizes[dim];
            offset += (size == result_.sizes[dim] ? index : index * size / result_.sizes[dim]) *
                      shape.strides[dim - missing];
        }
        const auto stride = [&](int dim) {
            return dim < missing ? 0 : shape.strides[dim - missing];
        };
        // A lone feature counts as adjacent, but a mask's lone key may stand for all.
        const bool is_lone = slot != mask_slot && shape.sizes[shape.rank - 1] == 1;
        const int64_t bytes = bytes_of(dtype);
        return {frame_.slots[slot] + offset * bytes, stride(outer_) * bytes,
                is_lone ? bytes : stride(outer_ + 1) * bytes, dtype};
    }

    const Frame &frame_;
    Shape result_;
    int outer_;
    bool skips_padding_;
};

constexpr int64_t whole_vectors(int64_t count) { return (count + lanes - 1) / lanes * lanes; }

// Hands out a thread's workspace in pieces that start on cache lines. Without memory, it measures.
class Carver {
  public:
    explicit Carver(char *memory = nullptr) : memory_(memory) {}

    float *floats(int64_t count) {
        const int64_t start = std::exchange(bytes_, bytes_ + (4 * count + 63) / 64 * 64);
        return memory_ ? reinterpret_cast<float *>(memory_ + start) : nullptr;
    }
    int64_t bytes() const { return bytes_; }

  private:
    char *memory_;
    int64_t bytes_ = 0;
};

// Calls body(addend), where addend(row, column, count) is what the mask adds to those scores.
template <typename Body> void with_addends(const Tile &mask, Body body) {
    const auto of_dtype = [&](auto dtype) {
        body([&](int64_t row, int64_t column, int count) {
            const char *from = mask.at(row, column);
            const Vector entry = mask.stride == bytes_of(dtype)
                                     ? read_adjacent<dtype>(from, count)
                                     : read_few<dtype>(from, mask.stride, count);
            if constexpr (dtype == PC_BOOL)
                return entry == 0 ? splat(-infinity) : Vector{};
            else
                return entry;
        });
    };
    if (mask.dtype == PC_BOOL)
        of_dtype(constant<PC_BOOL>);
    else
        with_constant(mask.dtype, of_dtype);
}

Needs needs_of_strips(const Heads &heads);
void attend_by_strips(const Heads &heads, const Frame &frame, Team &team);

} // namespace primcache::PC_ISA
