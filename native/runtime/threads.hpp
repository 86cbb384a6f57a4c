// Work on OpenMP's pool, which is torch's too.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include <omp.h>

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

// Whether body(begin, end) was true for any share of [0, count). The shares are those of oneDNN's
// and torch's elementwise kernels, so each thread finds its share in its own cache.
template <typename Body> bool any_share(int64_t count, int64_t serial_below, Body body) {
    if (count < serial_below || omp_get_max_threads() == 1) return body(int64_t{0}, count);
    bool found = false;
#pragma omp parallel reduction(|| : found)
    {
        const int64_t share = (count + omp_get_num_threads() - 1) / omp_get_num_threads();
        const int64_t begin = std::min(count, share * omp_get_thread_num());
        found = body(begin, std::min(count, begin + share));
    }
    return found;
}

constexpr int64_t serial_copy_bytes = 32768;

inline void copy_bytes(char *to, const char *from, int64_t bytes) {
    any_share(bytes, serial_copy_bytes, [&](int64_t begin, int64_t end) {
        std::memcpy(to + begin, from + begin, end - begin);
        return false;
    });
}

} // namespace primcache
