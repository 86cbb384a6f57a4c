#include "python/front.hpp"

namespace primcache {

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
    ++generation;
    patterns.clear();
    resized.clear();
    learnt.clear();
}

void Job::publish(PyObject *binding, double seconds, PyObject *site) const {
    invoke(front.hooks.publish, binding, from_integer(outcome), built ? built : Py_None,
           Ref::own(PyFloat_FromDouble(seconds)), site);
}

pc_status perform_tasks(Task *&next, Task *end, bool is_timed, bool is_brief) {
    pc_status status;
    const auto run = [&] { status = run_tasks(next, end, is_timed); };
    is_brief ? run() : without_gil(run);
    if (status == PC_OK || status == PC_SPECIAL || status == PC_SPECIAL_UNTOUCHED) return status;
    const Ref error = invoke(front.hooks.error_for, from_integer(status));
    PyErr_SetObject(reinterpret_cast<PyObject *>(Py_TYPE(+error)), error);
    throw PythonError{};
}

} // namespace primcache
