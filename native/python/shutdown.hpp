// Lets the process exit while daemon threads are still making calls.
#pragma once

namespace primcache {

// Makes `CallInProgress` take effect.
void wait_for_calls_at_exit();

// Needs the GIL. The first thread other than the main one installs a handler for std::terminate.
void prepare_thread_for_exit();

// Holds off the process's exit, which would destroy oneDNN's statics under a running call.
struct CallInProgress {
    CallInProgress();
    ~CallInProgress();
    CallInProgress(const CallInProgress &) = delete;
};

} // namespace primcache
