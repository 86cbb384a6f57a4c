// Work around a plan's steps on OpenMP's pool, which is torch's too.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include <omp.h>

#include "runtime/team.hpp"

namespace primcache {

// oneDNN reads the thread count from OpenMP, both when it builds a kernel and when it runs one.
// Its gemm leaves part of the result unwritten if it then gets fewer threads, so the count is one
// that OpenMP will grant.
class ThreadCount {
  public:
    explicit ThreadCount(int threads)
        : before_(omp_get_max_threads()), now_(std::min(threads, most_granted())),
          was_dynamic_(omp_get_dynamic()) {
        if (now_ != before_) omp_set_num_threads(now_);
        if (was_dynamic_) omp_set_dynamic(false);
    }
    ~ThreadCount() {
        if (now_ != before_) omp_set_num_threads(before_);
        if (was_dynamic_) omp_set_dynamic(true);
    }
    ThreadCount(const ThreadCount &) = delete;

  private:
    static int most_granted() { return omp_get_max_active_levels() ? omp_get_thread_limit() : 1; }

    int before_, now_;
    bool was_dynamic_;
};

// Calls work(team) on each thread of a team of up to `threads`.
template <typename Work> void with_team(int threads, Work work) {
    if (threads > 1) return Team::gather(threads, std::ref(work));
    Team alone;
    work(alone);
}

// Calls body(begin, end) for ranges that cover [0, count).
template <typename Body> void in_parallel(int64_t count, int64_t serial_below, Body body) {
    const int threads = count < serial_below ? 1 : omp_get_max_threads();
    with_team(threads, [&](Team &team) { team.for_each_range(count, threads, body); });
}

constexpr int64_t serial_copy_bytes = 32768;

inline void copy_bytes(char *to, const char *from, int64_t bytes) {
    in_parallel(bytes, serial_copy_bytes, [&](int64_t begin, int64_t end) {
        std::memcpy(to + begin, from + begin, end - begin);
    });
}

} // namespace primcache
