// The module primcache._front. Every function takes a fixed number of positional arguments.
#include "python/program.hpp"
#include "python/stamp.hpp"

namespace primcache {
namespace {

Ref none() { return Ref::share(Py_None); }

Ref connect(PyObject *probes, PyObject *hooks) {
    Torch torch(probes);
    torch.marks = std::move(front.torch.marks);
    front.torch = std::move(torch);
    const auto hook = [&](const char *name) { return attribute(hooks, name); };
    front.hooks = {hook("watched"),        hook("unusual"),       hook("learn"),
                   hook("resize"),         hook("differentiate"), hook("fall_back"),
                   hook("check_writable"), hook("share_memory"),  hook("prepare"),
                   hook("build"),          hook("repair"),        hook("deliver"),
                   hook("publish"),        hook("error_for"),     hook("learn_step"),
                   hook("resize_step"),    hook("run_step"),      hook("repair_step"),
                   hook("buffer_of"),      hook("tensor_in"),     hook("new_arena")};
    front.arenas = hook("arenas");
    front.arena_name = Ref::own(PyUnicode_InternFromString("arena"));
    front.unsupported_type = hook("unsupported_type");
    front.packed_type = hook("packed_type");
    front.listeners = hook("listeners");
    front.local_override = Probe(hook("local_override"));
    front.packed_form_name = Ref::own(PyUnicode_InternFromString("_operand"));
    front.bits_name = Ref::own(PyUnicode_InternFromString("bits"));
    front.mask_name = Ref::own(PyUnicode_InternFromString("mask"));
    return none();
}

Ref call_unless_watched(PyObject *op, PyObject *operands, PyObject *attributes, PyObject *out,
                        PyObject *inplace) {
    if (!front.torch.is_watched()) return call(op, operands, attributes, out, inplace);
    return invoke(front.hooks.watched, op, operands, attributes, out, inplace);
}

Ref is_plain(PyObject *object) {
    View view;
    return Ref::share(from_bool(front.torch.view(object, false, view)));
}

Ref locate_marks(PyObject *fields) {
    std::vector<int64_t> at = to_integers(fields);
    at.resize(7);
    front.torch.marks.locate({at[0], at[1], at[2], at[3], at[4], at[5], uintptr_t(at[6])});
    return none();
}

Storage storage_of(PyObject *object) {
    return front.torch.is_tensor(object) ? front.torch.marks.storage_of(object) : nullptr;
}

Ref mark(PyObject *tensor) {
    front.torch.marks.mark(storage_of(tensor));
    return none();
}

Ref is_marked(PyObject *tensor) {
    return Ref::share(from_bool(front.torch.marks.is_marked(storage_of(tensor))));
}

Ref know(PyObject *binding, PyObject *facts) {
    const auto known = std::make_shared<Known>(binding, facts);
    return Ref::own(
        PyTuple_Pack(2, +Capsule<SharedKnown>::wrap(known), +from_key(known->identity.key)));
}

Ref forget_signatures() {
    front.forget_signatures();
    return none();
}

Ref run_alone(PyObject *plan, PyObject *source, PyObject *result) {
    const SharedPlan held = to_plan(plan);
    Task task, *next = &task;
    task.plan = held.get();
    task.slots[0] = reinterpret_cast<char *>(to_integer(source));
    task.slots[PC_RESULT] = reinterpret_cast<char *>(to_integer(result));
    perform_tasks(next, &task + 1, false);
    return none();
}

Ref set_settings(PyObject *bits, PyObject *capacity) {
    front.process_settings = to_integer(bits);
    front.policy.history.set_capacity(to_integer(capacity));
    return none();
}

Ref lodge(PyObject *key, PyObject *family, PyObject *plan, PyObject *is_spare) {
    return Ref::share(from_bool(
        front.policy.lodge(to_key(key), to_key(family), to_plan(plan), is_true(is_spare))));
}

Ref evict(PyObject *key) {
    const SharedPlan dropped = front.policy.evict(to_key(key));
    return none();
}

Ref clear() {
    const std::vector<SharedPlan> dropped = front.policy.clear();
    return none();
}

Ref take_marks() {
    Ref keys = Ref::own(PyList_New(0));
    for (const Key &key : front.policy.take_marks())
        if (PyList_Append(keys, from_key(key))) throw PythonError{};
    return keys;
}

Ref list_cached() {
    Ref listed = Ref::own(PyList_New(0));
    for (const auto &[key, hits] : front.policy.list_cached())
        if (PyList_Append(listed, Ref::own(PyTuple_Pack(2, +from_key(key), +from_integer(hits)))))
            throw PythonError{};
    return listed;
}

Ref counts() { return from_integers(front.policy.counts, outcome_count); }

template <auto function, size_t... index>
PyObject *enter(PyObject *, PyObject *const *given, Py_ssize_t count) {
    prepare_thread_for_exit();
    if (count != sizeof...(index))
        return PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zd", sizeof...(index),
                            count);
    try {
        return function(given[index]...).release();
    } catch (const PythonError &) {
    } catch (const std::bad_alloc &) {
        PyErr_NoMemory();
    } catch (const std::exception &error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

template <typename... Given> auto indices_for(Ref (*)(Given...)) {
    return std::index_sequence_for<Given...>();
}

template <auto function, size_t... index> PyCFunction entrance(std::index_sequence<index...>) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter<function, index...>));
}

template <auto function> PyMethodDef method(const char *name) {
    return {name, entrance<function>(indices_for(function)), METH_FASTCALL, nullptr};
}

// core/front.py has each one's contract.
PyMethodDef methods[] = {
    method<connect>("connect"),
    method<call_unless_watched>("call"),
    method<call>("call_unwatched"),
    method<is_plain>("is_plain"),
    method<locate_marks>("locate_marks"),
    method<mark>("mark"),
    method<is_marked>("is_marked"),
    method<take_stamp>("take_stamp"),
    method<matches_stamp>("matches_stamp"),
    method<know>("know"),
    method<forget_signatures>("forget_signatures"),
    method<run_alone>("run_alone"),
    method<load_program>("load_program"),
    method<run_program>("run_program"),
    method<set_settings>("set_settings"),
    method<lodge>("lodge"),
    method<evict>("evict"),
    method<clear>("clear"),
    method<take_marks>("take_marks"),
    method<list_cached>("list_cached"),
    method<counts>("counts"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "primcache._front", nullptr, -1, methods, {}, {}, {}, {}};

} // namespace
} // namespace primcache

PyMODINIT_FUNC PyInit__front() { return PyModule_Create(&primcache::definition); }
