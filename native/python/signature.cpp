#include "python/signature.hpp"

#include <algorithm>

namespace primcache {
namespace {

// Each argument starts with one of these, or with an object's address.
enum Tag : int64_t { integer = -1, real = -2, text = -3, tuple = -4, tensor = -5 };

} // namespace

void Words::add_value(PyObject *value, const Torch &torch) {
    if (value == Py_None || PyBool_Check(value) || torch.is_dtype(value))
        return add_identity(value);
    if (PyLong_CheckExact(value) || (!PyTuple_CheckExact(value) && PyLong_Check(value))) {
        int overflows;
        add(integer);
        add(PyLong_AsLongLongAndOverflow(value, &overflows));
        is_complete_ &= !overflows;
    } else if (PyTuple_CheckExact(value) || PyTuple_Check(value)) {
        const Py_ssize_t count = PyTuple_Size(value);
        add(tuple);
        add(count);
        for (Py_ssize_t at = 0; at < count && is_complete_; ++at)
            add_value(PyTuple_GetItem(value, at), torch);
    } else if (PyFloat_Check(value)) {
        const double number = PyFloat_AsDouble(value);
        int64_t bits;
        std::memcpy(&bits, &number, sizeof bits);
        add(real);
        add(bits);
    } else if (PyUnicode_Check(value)) {
        Py_ssize_t length;
        const char *const letters = PyUnicode_AsUTF8AndSize(value, &length);
        if (!letters) throw PythonError{};
        add(text);
        add(length);
        for (Py_ssize_t at = 0; at < length; at += sizeof(int64_t)) {
            int64_t word = 0;
            std::memcpy(&word, letters + at, std::min<size_t>(sizeof word, length - at));
            add(word);
        }
    } else {
        is_complete_ = false;
    }
}

void Words::add_tensor(const Shape &shape, int64_t dtype) {
    add(tensor);
    add(dtype ^ int64_t{shape.rank} << 56);
    for (int dim = 0; dim < shape.rank; ++dim) {
        add(shape.sizes[dim]);
        add(shape.strides[dim]);
    }
}

void Words::add_pattern(const Shape &shape, int64_t dtype, bool is_written) {
    const auto [rank, sizes, strides] = shape;
    add(tensor);
    add(dtype ^ int64_t{rank + 1} << 56);
    for (int dim = 0; dim < rank; ++dim) {
        int64_t inner_dims = 0, inner_reach = 0;
        for (int other = 0; other < rank; ++other) {
            const bool is_inner = strides[other] < strides[dim];
            inner_dims += is_inner;
            inner_reach += is_inner ? (sizes[other] - 1) * strides[other] : 0;
            // Between equal strides, torch decides by the sizes.
            const bool ties = other < dim && strides[other] == strides[dim] && strides[dim] != 0;
            is_complete_ &= !(ties && sizes[dim] != 1 && sizes[other] != 1);
        }
        const bool may_share_addresses = sizes[dim] != 1 && strides[dim] <= inner_reach;
        is_complete_ &= sizes[dim] != 0 && !(is_written && may_share_addresses);
        const bool leaves_gap = sizes[dim] != 1 && strides[dim] != inner_reach + 1;
        add(inner_dims << 3 | leaves_gap << 2 | (sizes[dim] == 1) << 1 | (strides[dim] == 0));
    }
}

} // namespace primcache
