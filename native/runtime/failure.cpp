#include "runtime/failure.hpp"

#include <cstdio>

namespace {
thread_local char last_error[1024];
}

pc_status primcache::remember(pc_status status, const char *message) noexcept {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
}

const char *pc_last_error(void) { return last_error; }
