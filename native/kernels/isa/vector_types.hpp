// The vector of the instruction set that this file is being compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

namespace primcache::PC_ISA {

constexpr int lanes = PC_LANES;

using Vector = float __attribute__((vector_size(lanes * 4)));
using Bits = uint32_t __attribute__((vector_size(lanes * 4)));
using Integers = int32_t __attribute__((vector_size(lanes * 4))); // also what comparisons give

// Memory may have any alignment.
template <typename Value = Vector> Value load(const void *from) {
    Value value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

inline void store(void *to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

template <typename Result, typename Lane, int... index>
Result from_lanes(Lane lane, std::integer_sequence<int, index...>) {
    return Result{lane(index)...};
}

// The vector of lane(0), lane(1), ..., which compilers turn into shuffles or insertions.
template <typename Result = Vector, typename Lane> Result from_lanes(Lane lane) {
    return from_lanes<Result>(lane, std::make_integer_sequence<int, lanes>());
}

// Subtracting zero keeps the sign of a zero, which adding it would not.
inline Vector splat(float value) { return value - Vector{}; }

inline Bits bits_of(Vector vector) { return reinterpret_cast<Bits>(vector); }
inline Vector from_bits(Bits bits) { return reinterpret_cast<Vector>(bits); }

// True in the first `count` lanes.
inline Integers first_lanes(int count) {
    return from_lanes<Integers>([](int lane) { return lane; }) < count;
}

} // namespace primcache::PC_ISA
