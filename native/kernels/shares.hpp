// Shares a count of like pieces of work among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>

#include <omp.h>

namespace primcache::PC_ISA {

// Starting threads takes about as long as a pass over this many elements.
constexpr int threads_for(int64_t elements, int threads) { return elements < 32768 ? 1 : threads; }

// Calls body(begin, end, thread) for each thread's contiguous share of [0, count), unless that is
// empty. Only threads below `count` get any.
template <typename Body> void for_each_share(int64_t count, int threads, Body body) {
    if (count == 0) return;
    if (threads == 1 || count == 1) return body(int64_t{0}, count, 0);
#pragma omp parallel num_threads(threads)
    {
        const int thread = omp_get_thread_num();
        const int64_t share = (count + omp_get_num_threads() - 1) / omp_get_num_threads();
        const int64_t begin = share * thread;
        if (begin < count) body(begin, std::min(count, begin + share), thread);
    }
}

// Cores wait for memory unequally, so they shouldn't get equal shares. Here two threads start at
// the ends of one range and go on until they meet, so that each still knows which piece to fetch
// next.
class Pairs {
  public:
    static int64_t bytes(int threads) { return (threads + 1) / 2 * sizeof(Count); }

    // `memory` is aligned to 64 bytes. Must come before the threads start.
    Pairs(char *memory, int threads) : taken_(reinterpret_cast<Count *>(memory)) {
        for (int pair = 0; pair < (threads + 1) / 2; ++pair) new (taken_ + pair) Count;
    }

    // Each thread of the team calls this. `next` is `piece` itself at the end of the range.
    template <typename Body> void for_each(int64_t count, int thread, int team, Body body) const {
        const int first = thread / 2 * 2, step = thread == first ? 1 : -1;
        const int64_t begin = count * first / team, end = count * std::min(first + 2, team) / team;
        for (int64_t piece = step > 0 ? begin : end - 1;
             taken_[thread / 2].value.fetch_add(1, std::memory_order_relaxed) < end - begin;
             piece += step)
            body(piece, std::clamp(piece + step, begin, end - 1));
    }

  private:
    struct alignas(64) Count {
        std::atomic<int64_t> value{0};
    };

    Count *taken_;
};

} // namespace primcache::PC_ISA
