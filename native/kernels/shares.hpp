// Shares a count of like pieces of work among threads.
#pragma once

#include <algorithm>
#include <cstdint>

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

} // namespace primcache::PC_ISA
