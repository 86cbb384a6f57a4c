// What tells one plan from another, and the hashing that the tables share.
#pragma once

#include <cstddef>
#include <cstdint>

namespace primcache {

inline uint64_t mixed(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

// A digest of a plan's steps. Where they take their sizes at run time, `sized` has those mixed in.
// Calls whose sizes collide would share no more than their counts, since their steps are the same.
struct Key {
    uint64_t sized = 0;
    uint64_t steps = 0;

    bool operator==(const Key &other) const { return sized == other.sized && steps == other.steps; }

    struct Hash {
        size_t operator()(const Key &key) const noexcept { return key.sized; }
    };
};

} // namespace primcache
