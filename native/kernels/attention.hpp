// What attention's two methods share: the operands of one head, and the online softmax's constants.
//
// With NaN, infinities or overflow, eager's answer depends on which of its kernels runs and on that
// one's block sizes. So the methods only notice such values, and ask for a repair.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/elementary.hpp"
#include "kernels/tiles.hpp"
#include "runtime/step.hpp"

namespace primcache::PC_ISA {

// A row's running maximum starts here and not at minus infinity, so that a hidden key's weight is
// e^-inf = 0 even before the row has met any other.
constexpr float lowest_score = -FLT_MAX;

// Each has a row for each position. The mask's columns are the keys, and its data may be null.
struct Head {
    Tile query, key, value, mask, result;
};

struct Heads {
    static constexpr int outer_dims = 4, position_dim = 4, feature_dim = 5;

    explicit Heads(const pc_attention &spec)
        : spec(spec), queries(spec.query.sizes[position_dim]), keys(spec.key.sizes[position_dim]),
          width(spec.query.sizes[feature_dim]), value_width(spec.value.sizes[feature_dim]) {
        for (int dim = 0; dim < outer_dims; ++dim) count *= spec.result.sizes[dim];
        constexpr int last = outer_dims - 1;
        if (!spec.key.strides[last] && !spec.value.strides[last]) group = spec.result.sizes[last];
    }

    Head at(const Frame &frame, int64_t number) const {
        int64_t index[outer_dims];
        for (int dim = outer_dims - 1; dim >= 0; --dim) {
            index[dim] = number % spec.result.sizes[dim];
            number /= spec.result.sizes[dim];
        }
        const auto tile = [&](int slot, const pc_tensor &tensor) -> Tile {
            if (!tensor.rank) return {};
            const int64_t bytes = bytes_of(tensor.dtype);
            int64_t offset = 0;
            for (int dim = 0; dim < outer_dims; ++dim) offset += index[dim] * tensor.strides[dim];
            return {frame.slots[slot] + offset * bytes, tensor.strides[position_dim] * bytes,
                    tensor.strides[feature_dim] * bytes, tensor.dtype};
        };
        return {tile(0, spec.query), tile(1, spec.key), tile(2, spec.value), tile(3, spec.mask),
                tile(PC_RESULT, spec.result)};
    }

    // One, for fewer multiplications than `least`.
    int threads(int64_t least) const {
        return double(count) * queries * keys * (width + value_width) < least ? 1 : spec.threads;
    }

    pc_attention spec;
    int64_t queries, keys, width, value_width;
    int64_t count = 1;
    int64_t group = 1; // this many heads in a row have the same keys and values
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

std::unique_ptr<Step> attention_by_strips(const Heads &heads);

} // namespace primcache::PC_ISA
