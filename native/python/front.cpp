#include "python/front.hpp"

#include <chrono>

namespace primcache {
namespace {

// Fewer take less time than handing over the GIL would.
constexpr int64_t elements_worth_the_gil = 4096;

} // namespace

Front &front = *new Front;

int Front::settings() const {
    const Ref changes = local_override();
    if (changes == Py_None) return process_settings;
    const auto read = [&](PyObject *name) {
        return to_integer(Ref::own(PyObject_GetAttr(changes, name)));
    };
    return (process_settings & ~read(mask_name)) | read(bits_name);
}

void Front::forget_signatures() {
    patterns.clear();
    resized.clear();
    learnt.clear();
}

double seconds_now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
}

void Job::publish(PyObject *binding) const {
    invoke(front.hooks.publish, binding, from_integer(outcome), built ? built : Py_None,
           Ref::own(PyFloat_FromDouble(seconds)));
}

pc_status run_jobs(Job *&next, Job *end, bool is_timed) {
    pc_status status = PC_OK;
    const auto run = [&] {
        for (; next != end; ++next) {
            const double start = is_timed ? seconds_now() : 0;
            status = run_plan(*next->plan, next->arguments);
            if (is_timed) next->seconds += seconds_now() - start;
            if (status != PC_OK) return;
        }
    };
    // A packed weight is far larger than the result.
    const bool is_lone = end - next == 1 && next->arguments.nest && !next->known->prepares;
    is_lone && next->arguments.nest->elements() < elements_worth_the_gil ? run() : without_gil(run);

    if (status == PC_OK || status == PC_SPECIAL || status == PC_SPECIAL_UNTOUCHED) return status;
    const Ref error = invoke(front.hooks.error_for, from_integer(status));
    PyErr_SetObject(reinterpret_cast<PyObject *>(Py_TYPE(+error)), error);
    throw PythonError{};
}

} // namespace primcache
