// Whether a team is worth gathering while other threads compete for its cores.
//
// OpenMP ends a region only when every thread has arrived, and spins for milliseconds until then.
// Two processes that do so on the same cores take turns to wait for a thread that has none.
#pragma once

#include <algorithm>
#include <chrono>

namespace primcache {

class Crowding {
  public:
    using Clock = std::chrono::steady_clock;

    bool is_crowded(Clock::time_point now) const { return now < until_; }

    // Of a region that ended `now`: how long the caller waited for OpenMP, and at most how much
    // work the other threads took off it.
    void note(Clock::time_point now, Clock::duration waited, Clock::duration spared) {
        const auto lost = waited < usual_wait ? Clock::duration{} : std::min(waited, one_loss);
        debt_ = std::clamp(debt_ + lost - spared, Clock::duration{}, most_debt);
        if (debt_ < most_debt) return;
        until_ = now + pause;
        // One more long wait brings another pause, but waking the threads after this one doesn't.
        debt_ -= one_loss / 2;
    }

  private:
    // Waking a thread that sleeps takes less.
    static constexpr Clock::duration usual_wait = std::chrono::microseconds(200);
    // So it takes three long waits close together, and not one hiccup of the machine.
    static constexpr Clock::duration one_loss = std::chrono::milliseconds(4);
    static constexpr Clock::duration most_debt = std::chrono::milliseconds(10);
    static constexpr Clock::duration pause = std::chrono::milliseconds(100);

    Clock::duration debt_{};
    Clock::time_point until_{};
};

} // namespace primcache
