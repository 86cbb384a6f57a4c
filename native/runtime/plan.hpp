// Runs plans on the pointers of their calls.
#pragma once

#include "runtime/kept.hpp"
#include "runtime/nest.hpp"

namespace primcache {

class Chain;

struct Task {
    const pc_plan *plan = nullptr;
    char *slots[PC_RESULT + 1] = {}; // the operands, then the result
    float number = 0;
    const Nest *nest = nullptr;
    const Kept *kept = nullptr;
    const Chain *chain = nullptr; // that starts with this task
    double seconds = 0;           // a timed run adds to it
};

// Runs tasks in order until one meets special values or fails, and leaves `next` at that one.
// Neighbours whose steps are all ours share one parallel region. Needs no GIL. After a failure,
// pc_last_error says why.
pc_status run_tasks(Task *&next, Task *end, bool is_timed) noexcept;

double seconds_now();

} // namespace primcache
