// Reads regions as "microseconds waited, microseconds spared", 1 ms apart, and prints for each
// whether the next would be the caller's alone.
#include "runtime/crowding.hpp"

#include <iostream>

int main() {
    using std::chrono::microseconds;
    primcache::Crowding crowding;
    primcache::Crowding::Clock::time_point now;
    for (long waited, spared; std::cin >> waited >> spared;) {
        now += microseconds(1000);
        if (!crowding.is_crowded(now))
            crowding.note(now, microseconds(waited), microseconds(spared));
        std::cout << crowding.is_crowded(now);
    }
}
