// Python's objects in C++, through its stable ABI.
//
// Whatever may give up the GIL is noexcept. Python ends a daemon thread by unwinding it, which
// must stop before any of our destructors runs without the GIL: see shutdown.cpp.
#pragma once

#include <Python.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace primcache {

// Thrown once a Python exception has been set.
struct PythonError {};

class Ref {
  public:
    Ref() = default;
    Ref(const Ref &other) : object_(Py_XNewRef(other.object_)) {}
    Ref(Ref &&other) noexcept : object_(other.release()) {}
    ~Ref() { Py_XDECREF(object_); }

    Ref &operator=(Ref other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }

    // Takes over a new reference, or throws for the error that a null one stands for.
    static Ref own(PyObject *object) {
        if (!object) throw PythonError{};
        Ref ref;
        ref.object_ = object;
        return ref;
    }
    static Ref share(PyObject *object) { return own(Py_XNewRef(object)); }

    operator PyObject *() const { return object_; }
    PyObject *release() { return std::exchange(object_, nullptr); }

  private:
    PyObject *object_ = nullptr;
};

template <typename Body> auto without_unwinding(Body body) noexcept { return body(); }

template <typename... Given> Ref invoke(PyObject *function, const Given &...given) {
    return Ref::own(without_unwinding([&] {
        return PyObject_CallFunctionObjArgs(function, static_cast<PyObject *>(given)..., nullptr);
    }));
}

template <typename Body> void without_gil(Body body) noexcept {
    PyThreadState *const thread = PyEval_SaveThread();
    body();
    PyEval_RestoreThread(thread);
}

inline Ref attribute(PyObject *object, const char *name) {
    return Ref::own(PyObject_GetAttrString(object, name));
}

inline bool is_true(PyObject *object) {
    if (object == Py_False || object == Py_None) return false;
    const int truth = PyObject_IsTrue(object);
    if (truth < 0) throw PythonError{};
    return truth;
}

inline int64_t to_integer(PyObject *object) {
    const int64_t value = PyLong_AsLongLong(object);
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return value;
}

inline Ref from_integer(int64_t value) { return Ref::own(PyLong_FromLongLong(value)); }
inline PyObject *from_bool(bool value) { return value ? Py_True : Py_False; }

inline std::vector<Ref> items_of(PyObject *iterable) {
    const Ref tuple = Ref::own(PySequence_Tuple(iterable));
    std::vector<Ref> items(PyTuple_Size(tuple));
    for (size_t at = 0; at < items.size(); ++at) items[at] = Ref::share(PyTuple_GetItem(tuple, at));
    return items;
}

inline std::vector<int64_t> to_integers(PyObject *iterable) {
    std::vector<int64_t> values;
    for (const Ref &item : items_of(iterable)) values.push_back(to_integer(item));
    return values;
}

inline Ref from_integers(const int64_t *values, int count) {
    Ref tuple = Ref::own(PyTuple_New(count));
    for (int at = 0; at < count; ++at)
        PyTuple_SetItem(tuple, at, from_integer(values[at]).release());
    return tuple;
}

// Hands a C++ object to Python, and gets it back.
template <typename Object> struct Capsule {
    static constexpr char name[] = "primcache";

    static Ref wrap(Object object) {
        return Ref::own(PyCapsule_New(new Object(std::move(object)), name,
                                      [](PyObject *capsule) { delete &unwrap(capsule); }));
    }

    static Object &unwrap(PyObject *capsule) {
        void *const pointer = PyCapsule_GetPointer(capsule, name);
        if (!pointer) throw PythonError{};
        return *static_cast<Object *>(pointer);
    }
};

// A function that every call needs. Where it is a builtin, its C function is called directly: the
// interpreter's way there would be most of the cost.
class Probe {
  public:
    Probe() = default;
    explicit Probe(Ref function) : Probe(function, function) {}

    // `function` is a method, and `bound` the same one bound to any object of its class.
    Probe(Ref function, const Ref &bound) : function_(std::move(function)) {
        if (!PyCFunction_Check(bound)) return;
        is_method_ = bound != function_;
        convention_ = PyCFunction_GetFlags(bound);
        direct_ = reinterpret_cast<void (*)()>(PyCFunction_GetFunction(bound));
        self_ = PyCFunction_GetSelf(bound);
    }

    // With one argument or none.
    Ref operator()(PyObject *subject = nullptr) const {
        using Fast = PyObject *(*)(PyObject *, PyObject *const *, Py_ssize_t);
        using FastWithNames = PyObject *(*)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);
        PyObject *const self = is_method_ ? subject : self_;
        PyObject *const argument = is_method_ ? nullptr : subject;
        const Py_ssize_t count = argument != nullptr;
        return Ref::own(without_unwinding([&] {
            if (convention_ == (count ? METH_O : METH_NOARGS))
                return reinterpret_cast<PyCFunction>(direct_)(self, argument);
            if (convention_ == METH_FASTCALL)
                return reinterpret_cast<Fast>(direct_)(self, &argument, count);
            if (convention_ == (METH_FASTCALL | METH_KEYWORDS))
                return reinterpret_cast<FastWithNames>(direct_)(self, &argument, count, nullptr);
            return PyObject_CallFunctionObjArgs(function_, subject, nullptr);
        }));
    }

    // With a tuple of arguments.
    Ref apply(PyObject *arguments) const {
        return Ref::own(without_unwinding([&] {
            return convention_ == METH_VARARGS
                       ? reinterpret_cast<PyCFunction>(direct_)(self_, arguments)
                       : PyObject_Call(function_, arguments, nullptr);
        }));
    }

  private:
    Ref function_;
    void (*direct_)() = nullptr;
    PyObject *self_ = nullptr;
    int convention_ = 0;
    bool is_method_ = false;
};

} // namespace primcache
