// Reads torch's tensors and modes, through what pytorch/compat.py hands over. No torch header.
#pragma once

#include <optional>

#include "python/dlpack.hpp"
#include "python/marks.hpp"
#include "python/objects.hpp"
#include "runtime/nest.hpp"

namespace primcache {

// A tensor whose pointer and strides lead to its values.
struct View {
    Shape shape;
    char *data = nullptr;
    dlpack::Dtype dtype = {};

    int64_t element_bytes() const { return (dtype.bits * dtype.lanes + 7) / 8; }
    int64_t dtype_word() const { return dtype.code | dtype.bits << 8 | int64_t{dtype.lanes} << 16; }

    // The bytes from its first element to the end of its last.
    size_t span() const;
    // Whether the stretches from their first byte to their last meet.
    bool may_overlap(const View &other) const;
    // Whether both are the same elements at the same places.
    bool is_same(const View &other) const;
};

class Torch {
  public:
    Torch() = default;
    explicit Torch(PyObject *probes);

    bool is_tensor(PyObject *object) const {
        PyObject *const type = reinterpret_cast<PyObject *>(Py_TYPE(object));
        return type == tensor_type_ || type == parameter_type_;
    }
    bool is_parameter(PyObject *object) const {
        return reinterpret_cast<PyObject *>(Py_TYPE(object)) == parameter_type_;
    }
    bool is_dtype(PyObject *object) const {
        return reinterpret_cast<PyObject *>(Py_TYPE(object)) == dtype_type_;
    }

    // Whether a tracer, a mode or the profiler must see calls.
    bool is_watched() const;
    int64_t threads() const { return to_integer(threads_()); }
    bool is_grad_enabled() const { return is_true(is_grad_enabled_()); }
    bool requires_grad(PyObject *tensor) const;
    // Whether autograd or inference mode may forbid a write.
    bool may_be_protected(PyObject *tensor) const;

    // False for anything but a plain CPU tensor that has its memory. Asking for a writable view
    // clears a mark and moves copy-on-write storage, so that must come before a call's other views.
    bool view(PyObject *object, bool is_written, View &view) const;
    // Of a tensor that is known to be plain, and has had a writable view if it is to be written.
    char *address(PyObject *tensor) const;

    // Takes a tuple of sizes, strides and dtype.
    Ref allocate(PyObject *form) const { return allocate_.apply(form); }
    void note_write(PyObject *tensor) const;

    Marks marks;

  private:
    // torch's stable C interface. Each gives 0 for success.
    struct Getters {
        int32_t (*rank)(void *, int64_t *);
        int32_t (*sizes)(void *, int64_t **);
        int32_t (*strides)(void *, int64_t **);
        int32_t (*dtype)(void *, int32_t *);
        int32_t (*device_type)(void *, int32_t *);
        int32_t (*data)(void *, char **);
    };

    // A module's variable, and the value that it has while nothing watches.
    struct Variable {
        Ref globals, name, quiet;
    };

    bool export_view(PyObject *tensor, View &view) const;
    // It leaves a mark in place, which DLPack would clear.
    bool read_only_view(PyObject *tensor, View &view) const;
    bool view_for_reading(PyObject *tensor, View &view) const;
    dlpack::Dtype dtype_of(PyObject *tensor, int32_t code) const;

    Getters get_ = {};
    mutable dlpack::Dtype dtypes_[64] = {}; // by torch's code, as they are met
    const dlpack::Exchange *exchange_ = nullptr;
    Ref tensor_type_, parameter_type_, dtype_type_, requires_grad_, zero_;
    descrgetfunc get_property_ = nullptr;
    std::vector<Probe> watchers_;
    std::vector<Variable> variables_;
    Probe threads_, is_grad_enabled_, is_inference_mode_, is_inference_, is_negated_;
    Probe is_copy_on_write_, storage_offset_, increment_versions_, allocate_;
};

} // namespace primcache
