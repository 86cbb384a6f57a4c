// Runs a plan's steps on the pointers of one call.
#pragma once

#include "runtime/nest.hpp"

namespace primcache {

struct Arguments {
    char *slots[PC_RESULT + 1] = {}; // the operands, then the result
    float number = 0;
    const Nest *nest = nullptr;
};

// Needs no GIL. After a failure, pc_last_error says why.
pc_status run_plan(const pc_plan &plan, const Arguments &arguments) noexcept;

} // namespace primcache
