#include "runtime/team.hpp"

#include <memory>
#include <utility>

#include <omp.h>
#include <sched.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "runtime/crowding.hpp"

namespace primcache {
namespace {

// About as long as a piece takes. A longer wait may be for a thread that needs this core.
constexpr int spins_before_yielding = 1000;

#if defined(__x86_64__)
void relax() { _mm_pause(); }
unsigned rounding_mode() { return _mm_getcsr() & ~_MM_EXCEPT_MASK; }
void set_rounding_mode(unsigned mode) { _mm_setcsr(mode); }
#else
void relax() {}
unsigned rounding_mode() { return 0; }
void set_rounding_mode(unsigned) {}
#endif

} // namespace

void Team::gather(int threads, const std::function<void(Team &)> &work) {
    constexpr int usual_counters = 9;
    Counter usual[usual_counters];
    std::unique_ptr<Counter[]> many;
    if (threads >= usual_counters) many.reset(new Counter[threads + 1]);
    Counter *const counters = many ? many.get() : usual;
    thread_local Crowding crowding;
    const auto start = Crowding::Clock::now();
    if (crowding.is_crowded(start)) {
        // As if the others were late: the pieces are the same, and so are the bits.
        Team team;
        team.size_ = threads;
        team.counters_ = counters;
        return work(team);
    }
    Crowding::Clock::duration worked{};
    // torch.set_flush_denormal reaches one thread alone, and no result may depend on which it is.
    const unsigned callers_mode = rounding_mode();
#pragma omp parallel num_threads(threads)
    {
        const unsigned own_mode = rounding_mode();
        if (own_mode != callers_mode) set_rounding_mode(callers_mode);
        Team team;
        team.thread_ = omp_get_thread_num();
        team.size_ = omp_get_num_threads();
        team.counters_ = counters;
        const auto begun = Crowding::Clock::now();
        work(team);
        if (team.leads()) worked = Crowding::Clock::now() - begun;
        if (own_mode != callers_mode) set_rounding_mode(own_mode);
    }
    const auto end = Crowding::Clock::now();
    crowding.note(end, end - start - worked, worked * (threads - 1));
}

void Team::begin(int64_t turns) {
    ++loop_;
    goal_ += turns_ = turns;
    visited_ = 0;
}

// A range's counter has the number of the last loop that used it, and how many turns that loop
// has taken from the range's front and from its back. So it never needs to be reset.
bool Team::take_from(int owner, Turn &turn) {
    const int64_t first = pieces(turns_ * owner, size_), end = pieces(turns_ * (owner + 1), size_);
    if (first == end) return false;
    const bool is_own = owner == thread_;
    std::atomic<uint64_t> &counter = counters_[1 + owner].value;
    for (uint64_t seen = counter.load(std::memory_order_relaxed); seen >> 32 <= loop_;) {
        const uint64_t state = seen >> 32 == loop_ ? seen : loop_ << 32;
        const int64_t front = first + (state >> 16 & 0xffff), back = end - 1 - (state & 0xffff);
        if (front > back) break;
        const uint64_t taken = state + (is_own ? 1 << 16 : 1);
        if (!counter.compare_exchange_weak(seen, taken, std::memory_order_relaxed)) continue;
        turn =
            is_own ? Turn{front, std::min(front + 1, back)} : Turn{back, std::max(back - 1, front)};
        return true;
    }
    return false;
}

bool Team::take(Turn &turn) {
    std::atomic<uint64_t> &done = counters_[0].value;
    const auto is_over = [&] { return done.load(std::memory_order_acquire) >= goal_; };
    for (; visited_ < size_; ++visited_) {
        if (take_from((thread_ + visited_) % size_, turn)) return ++unreported_;
        if (unreported_) done.fetch_add(std::exchange(unreported_, 0), std::memory_order_release);
        if (is_over()) return false;
    }
    for (int64_t spins = 0; !is_over(); ++spins)
        spins < spins_before_yielding ? relax() : void(sched_yield());
    return false;
}

} // namespace primcache
