// Lets the process exit while daemon threads are still making calls.
#pragma once

namespace primcache {

// Holds off the process's exit, which would destroy oneDNN's statics under a running call.
struct CallInProgress {
    CallInProgress();
    ~CallInProgress();
    CallInProgress(const CallInProgress &) = delete;
};

} // namespace primcache
