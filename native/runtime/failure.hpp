// How an error travels from anywhere in the native layer to its caller.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

extern "C" {
#include "python/primcache.h"
}
#include "python/shutdown.hpp"

namespace primcache {

struct Failure : std::runtime_error {
    Failure(pc_status status, const std::string &message)
        : std::runtime_error(message), status(status) {}
    pc_status status;
};

pc_status remember(pc_status status, const char *message) noexcept;

// Runs the body of a C entry point: no exception may cross into Python.
template <typename Body> pc_status entry_point(Body body) noexcept {
    CallInProgress call;
    try {
        return body();
    } catch (const Failure &failure) {
        return remember(failure.status, failure.what());
    } catch (const std::bad_alloc &) {
        return remember(PC_NO_MEMORY, "out of memory");
    } catch (const std::exception &error) {
        return remember(PC_FAILED, error.what());
    }
}

} // namespace primcache
