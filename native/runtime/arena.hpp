// Plans one block of memory for results that are alive at different times.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/scratch.hpp"

namespace primcache {

class ArenaPlan {
  public:
    // The lowest offset that is free from step `first` through step `last`, where memory is most
    // likely to be in the cache still. `first` must never decrease.
    int64_t place(int64_t bytes, int64_t first, int64_t last) {
        const auto is_over = [&](const Block &block) { return block.last < first; };
        live_.erase(std::remove_if(live_.begin(), live_.end(), is_over), live_.end());
        int64_t begin = 0;
        auto next = live_.begin();
        for (; next != live_.end() && next->begin - begin < bytes; ++next) begin = next->end;
        const int64_t end = begin + Scratch::aligned(bytes);
        live_.insert(next, {begin, end, last});
        bytes_ = std::max(bytes_, end);
        return begin;
    }

    int64_t bytes() const { return bytes_; }

  private:
    struct Block {
        int64_t begin, end, last;
    };

    std::vector<Block> live_; // by offset
    int64_t bytes_ = 0;
};

} // namespace primcache
