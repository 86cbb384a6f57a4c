// The only file that knows of the interpreter.
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "shutdown.hpp"

#include <atomic>
#include <exception>

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace primcache {
namespace {

std::atomic<int> calls_in_progress;
std::atomic<bool> exiting;
thread_local bool runs_exit_handlers;
std::terminate_handler next_terminate_handler;

[[noreturn]] void sleep_until_exit() {
    for (;;) pause();
}

void wait_for_calls() {
    runs_exit_handlers = true;
    exiting = true;
    while (calls_in_progress > 0) usleep(1000);
}

// Python before 3.14 ends a daemon thread by unwinding it from wherever it next asks for the GIL.
// In torch's methods, which every call uses, that is a destructor, so C++ aborts the process.
// Such a thread sleeps instead, as it does in later Pythons.
void on_terminate() {
    const bool is_main_thread = syscall(SYS_gettid) == getpid();
    if (!Py_IsInitialized() && !is_main_thread && !std::current_exception()) sleep_until_exit();
    next_terminate_handler();
}

__attribute__((constructor)) void install_handlers() {
    // std::atexit would be too late: oneDNN makes statics at first use, and those are destroyed
    // before any handler that is older than they are runs.
    Py_AtExit(wait_for_calls);
    next_terminate_handler = std::set_terminate(on_terminate);
    pthread_atfork(nullptr, nullptr, [] { calls_in_progress = 0; });
}

} // namespace

CallInProgress::CallInProgress() {
    ++calls_in_progress;
    if (!exiting || runs_exit_handlers) return;
    --calls_in_progress;
    sleep_until_exit();
}

CallInProgress::~CallInProgress() { --calls_in_progress; }

} // namespace primcache
