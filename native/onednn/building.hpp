// Keeps a shortage of memory while a kernel is built from outlasting the call that met it.
//
// oneDNN's assembler records a failed allocation in a thread-local variable that nothing clears,
// and from then on refuses to generate code on that thread.
#pragma once

#include <cstddef>
#include <future>
#include <new>

#include <sys/mman.h>

#include "onednn/library.hpp"

namespace primcache {

// Throws unless there is room for the code of a large kernel, so that oneDNN seldom runs short.
inline void require_room_for_code() {
    constexpr size_t bytes = size_t{16} << 20;
    void *room = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) throw Failure(PC_NO_MEMORY, "out of memory to build a kernel");
    munmap(room, bytes);
}

inline thread_local bool assembler_may_be_spoilt = false;

// Runs `build` on this thread, or on a new one if a build has ever failed on this one.
template <typename Build> void with_working_assembler(Build build) {
    require_room_for_code();
    try {
        assembler_may_be_spoilt ? std::async(std::launch::async, build).get() : build();
    } catch (const Failure &failure) {
        assembler_may_be_spoilt |= failure.status == PC_NO_MEMORY || failure.status == PC_FAILED;
        throw;
    } catch (const std::bad_alloc &) {
        assembler_may_be_spoilt = true;
        throw;
    }
}

} // namespace primcache
