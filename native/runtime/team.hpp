// The threads of one parallel region, and how they share out work.
//
// Each thread starts on a range of its own, where it finds its data in its own cache, and then
// takes pieces from the far ends of the others' ranges. A loop is over when all its pieces are
// done, not when all threads have arrived, so a thread that has lost its core holds no one up.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace primcache {

constexpr int64_t pieces(int64_t count, int64_t each) { return (count + each - 1) / each; }
constexpr int64_t rounded_up(int64_t count, int64_t unit) { return pieces(count, unit) * unit; }

// Starting threads takes about as long as a pass over this many elements.
constexpr int threads_for(int64_t elements, int threads) { return elements < 32768 ? 1 : threads; }

// One thread's handle on its team. All threads must make the same loops in the same order, and
// touch shared data only inside them: a late thread passes loops that ended long ago.
class Team {
  public:
    // A team of the calling thread alone.
    Team() = default;

    // Calls `work` on each of up to `threads` threads of OpenMP's pool, which is torch's too.
    static void gather(int threads, const std::function<void(Team &)> &work);

    // Whose working memory this thread uses, in a loop for so many threads.
    int worker(int threads) const { return threads == 1 ? 0 : thread_; }
    bool leads() const { return thread_ == 0; }

    // Has the team call body(piece, next) once for each piece, and returns when all are done.
    // `next` is the piece that this thread expects to take next, or else `piece`. `threads` is the
    // call's count, or 1 for work that is too small to share.
    template <typename Body> void for_each(int64_t count, int threads, Body body) {
        if (count <= 0) return;
        const bool is_shared = size_ > 1 && threads > 1;
        const int64_t each = is_shared ? pieces(count, most_turns) : count;
        if (size_ > 1) begin(pieces(count, each));
        for (Turn turn; size_ == 1 || take(turn);) {
            const int64_t end = std::min(count, (turn.index + 1) * each);
            for (int64_t piece = turn.index * each; piece < end; ++piece)
                body(piece, each == 1 ? turn.next : std::min(piece + 1, end - 1));
            if (size_ == 1) return;
        }
    }

    // Calls body(begin, end) for ranges that cover [0, count).
    template <typename Body> void for_each_range(int64_t count, int threads, Body body) {
        const int64_t ranges = std::min<int64_t>(count, threads == 1 ? 1 : size_ * ranges_each);
        for_each(ranges, threads, [&](int64_t range, int64_t) {
            ranges == 1 ? body(int64_t{0}, count)
                        : body(count * range / ranges, count * (range + 1) / ranges);
        });
    }

  private:
    static constexpr int64_t most_turns = 0xffff;
    static constexpr int ranges_each = 4;

    struct Turn {
        int64_t index = 0, next = 0;
    };
    struct alignas(64) Counter {
        std::atomic<uint64_t> value{0};
    };

    void begin(int64_t turns);
    // False once the loop is over.
    bool take(Turn &turn);
    bool take_from(int owner, Turn &turn);

    int thread_ = 0, size_ = 1;
    // How many turns are done in all loops so far, then a counter for each thread's range.
    Counter *counters_ = nullptr;
    uint64_t loop_ = 0, goal_ = 0, unreported_ = 0;
    int64_t turns_ = 0;
    int visited_ = 0; // the ranges in which nothing is left
};

} // namespace primcache
