#include "python/stamp.hpp"

#include <algorithm>
#include <string_view>

#include "python/front.hpp"

namespace primcache {
namespace {

std::vector<int64_t> form_of(const View &view) {
    const Shape &shape = view.shape;
    std::vector<int64_t> form{view.dtype_word()};
    form.insert(form.end(), shape.sizes, shape.sizes + shape.rank);
    form.insert(form.end(), shape.strides, shape.strides + shape.rank);
    return form;
}

bool has_form(const View &view, const std::vector<int64_t> &form) {
    const Shape &shape = view.shape;
    if (form.size() != size_t(1 + 2 * shape.rank) || form[0] != view.dtype_word()) return false;
    for (int dim = 0; dim < shape.rank; ++dim)
        if (form[1 + dim] != shape.sizes[dim] || form[1 + shape.rank + dim] != shape.strides[dim])
            return false;
    return true;
}

std::string_view bytes_of(const View &view) { return {view.data, view.span()}; }

} // namespace

bool Stamp::add_parameter(PyObject *tensor) {
    Torch &torch = front.torch;
    Member &member = members_.emplace_back();
    if (tensor == Py_None) return true;
    // Any other tensor is likely to be new on each call, and not worth packing.
    if (!torch.is_parameter(tensor)) return false;
    // A write that is under way in another thread already has its pointer, and moves this after.
    member.version = torch.version(tensor);
    View view;
    if (!torch.view(tensor, false, view)) return false;
    member.storage = torch.marks.storage_of(tensor);
    if (!torch.marks.is_marked(member.storage)) return false;
    member.form = form_of(view);
    member.data = view.data;
    member.spell = torch.marks.spell_of(member.storage);
    return true;
}

// Statistics are small, and may be new tensors with old values, so they are compared whole.
bool Stamp::add_statistic(PyObject *tensor) {
    View view;
    if (!front.torch.view(tensor, false, view)) return false;
    Member &member = members_.emplace_back();
    member.form = form_of(view);
    member.values = bytes_of(view);
    return true;
}

std::optional<Stamp> Stamp::take(PyObject *parameters, PyObject *statistics) {
    Stamp stamp;
    for (const Ref &tensor : items_of(parameters))
        if (!stamp.add_parameter(tensor)) return std::nullopt;
    for (const Ref &tensor : items_of(statistics))
        if (!stamp.add_statistic(tensor)) return std::nullopt;
    return stamp;
}

bool Stamp::holds(size_t position, PyObject *tensor) const {
    const Torch &torch = front.torch;
    const Member &member = members_[position];
    if (member.form.empty()) return tensor == Py_None;
    View view;
    if (!member.spell)
        return torch.view(tensor, false, view) && has_form(view, member.form) &&
               bytes_of(view) == member.values;
    // The storage is compared first: the one that was stamped may be gone.
    return torch.is_parameter(tensor) && torch.marks.storage_of(tensor) == member.storage &&
           torch.marks.is_marked(member.storage) && !member.spell->is_over &&
           torch.read_only_view(tensor, view) && view.data == member.data &&
           has_form(view, member.form) &&
           (!member.version || torch.version(tensor) == member.version);
}

bool Stamp::holds(PyObject *const *tensors) const {
    for (size_t position = 0; position < size(); ++position)
        if (!holds(position, tensors[position])) return false;
    return true;
}

Ref take_stamp(PyObject *parameters, PyObject *statistics) {
    std::optional<Stamp> stamp = Stamp::take(parameters, statistics);
    return stamp ? Capsule<Stamp>::wrap(std::move(*stamp)) : Ref::share(Py_None);
}

Ref matches_stamp(PyObject *capsule, PyObject *parameters, PyObject *statistics) {
    const Stamp &stamp = Stamp::of(capsule);
    size_t position = 0;
    for (PyObject *const tensors : {parameters, statistics}) {
        const Ref tuple = Ref::own(PySequence_Tuple(tensors));
        for (Py_ssize_t at = 0, count = PyTuple_Size(tuple); at < count; ++at, ++position)
            if (position == stamp.size() || !stamp.holds(position, PyTuple_GetItem(tuple, at)))
                return Ref::share(Py_False);
    }
    return Ref::share(from_bool(position == stamp.size()));
}

} // namespace primcache
