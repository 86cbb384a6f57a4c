#include "python/stamp.hpp"

#include <algorithm>
#include <string_view>

#include "python/front.hpp"

namespace primcache {
namespace {

constexpr size_t cache_line = 64;

void prefetch_lines(const void *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += cache_line)
        __builtin_prefetch(reinterpret_cast<const void *>(reinterpret_cast<uintptr_t>(start) + at));
}

// Up to this rank, a TensorImpl has its sizes and strides in itself.
constexpr int highest_rank = 5;

std::string_view bytes_of(const View &view) { return {view.data, view.span()}; }

Words form_of(const View &view) {
    Words form;
    form.add_tensor(view.shape, view.dtype_word());
    return form;
}

} // namespace

Stamp::Likeness Stamp::Likeness::of(const char *impl) {
    const Marks &marks = front.torch.marks;
    return {impl, marks.use_count(impl), std::string(marks.body_of(impl))};
}

// A write that is under way in another thread took its pointer before the mark was set. When it
// ends, it moves the version, or else lets go of the tensor or of an alias such as `.data`.
bool Stamp::Likeness::is_of(const char *present) const {
    const Marks &marks = front.torch.marks;
    return present == impl && marks.use_count(impl) >= use_count && marks.has_body(impl, body);
}

void Stamp::prefetch() const {
    prefetch_lines(members_.data(), size() * sizeof(Member));
    for (const Member &member : members_) {
        if (!member.spell) continue;
        for (const Likeness *likeness : {&member.tensor, &member.storage}) {
            prefetch_lines(likeness->impl, likeness->body.size() + cache_line);
            prefetch_lines(likeness->body.data(), likeness->body.size() + cache_line);
        }
        __builtin_prefetch(member.spell.get());
        __builtin_prefetch(member.counter);
    }
}

bool Stamp::add_parameter(PyObject *tensor) {
    Torch &torch = front.torch;
    Member &member = members_.emplace_back();
    if (tensor == Py_None) return true;
    View view;
    // Any other tensor is likely to be new on each call, and not worth packing.
    if (!torch.is_parameter(tensor) || !torch.view(tensor, false, view)) return false;
    const Storage storage = torch.marks.storage_of(tensor);
    if (!storage || view.shape.rank > highest_rank) return false;
    member.tensor = Likeness::of(impl_of(tensor));
    member.storage = Likeness::of(storage);
    member.counter = torch.marks.version_of(member.tensor.impl);
    if (member.counter) member.version = __atomic_load_n(member.counter, __ATOMIC_ACQUIRE);
    if (!torch.marks.is_marked(storage)) return false;
    member.spell = torch.marks.spell_of(storage);
    return true;
}

// Statistics are small, and may be new tensors with old values, so they are compared whole.
bool Stamp::add_statistic(PyObject *tensor) {
    View view;
    if (!front.torch.view(tensor, false, view)) return false;
    const Words form = form_of(view);
    if (!form.is_complete()) return false;
    Member &member = members_.emplace_back();
    member.form.assign(form.begin(), form.end());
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
    // Each comparison shows that the object which the next one reads is still alive.
    if (member.spell)
        return torch.is_parameter(tensor) && member.tensor.is_of(impl_of(tensor)) &&
               member.storage.is_of(torch.marks.storage_of(tensor)) && !member.spell->is_over &&
               (!member.counter ||
                __atomic_load_n(member.counter, __ATOMIC_ACQUIRE) == member.version);
    if (member.form.empty()) return tensor == Py_None;
    View view;
    if (!torch.view(tensor, false, view)) return false;
    const Words form = form_of(view);
    return std::equal(form.begin(), form.end(), member.form.begin(), member.form.end()) &&
           bytes_of(view) == member.values;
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
    stamp.prefetch();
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
