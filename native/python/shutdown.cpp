#include "python/shutdown.hpp"

#include <Python.h>

#include <atomic>
#include <exception>
#include <mutex>

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace primcache {
namespace {

std::atomic<int> calls_in_progress;
std::atomic<bool> exiting;
thread_local bool runs_exit_handlers;
std::terminate_handler next_terminate_handler;

bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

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
    if (!Py_IsInitialized() && !is_main_thread() && !std::current_exception()) sleep_until_exit();
    next_terminate_handler();
}

} // namespace

void wait_for_calls_at_exit() {
    static std::once_flag once;
    std::call_once(once, [] {
        // std::atexit would be too late: oneDNN makes statics at first use, and those are
        // destroyed before any handler that is older than they are runs.
        Py_AtExit(wait_for_calls);
        pthread_atfork(nullptr, nullptr, [] { calls_in_progress = 0; });
    });
}

void prepare_thread_for_exit() {
    thread_local bool is_prepared = false;
    if (is_prepared) return;
    is_prepared = true;
    if (!is_main_thread() && !next_terminate_handler)
        next_terminate_handler = std::set_terminate(on_terminate);
}

CallInProgress::CallInProgress() {
    ++calls_in_progress;
    if (!exiting || runs_exit_handlers) return;
    --calls_in_progress;
    sleep_until_exit();
}

CallInProgress::~CallInProgress() { --calls_in_progress; }

} // namespace primcache
