#include "python/tensors.hpp"

#include <algorithm>

namespace primcache {
namespace {

// A view of a storage without memory has its offset for an address, and no storage is this large.
constexpr uintptr_t surely_memory = uintptr_t{1} << 42;

bool is_empty(const Shape &shape) {
    return std::find(shape.sizes, shape.sizes + shape.rank, 0) != shape.sizes + shape.rank;
}

uintptr_t end_of(const View &view) { return reinterpret_cast<uintptr_t>(view.data) + view.span(); }

} // namespace

size_t View::span() const {
    if (is_empty(shape)) return 0;
    int64_t last = 0;
    for (int dim = 0; dim < shape.rank; ++dim) last += (shape.sizes[dim] - 1) * shape.strides[dim];
    return (last + 1) * element_bytes();
}

bool View::may_overlap(const View &other) const {
    return reinterpret_cast<uintptr_t>(data) < end_of(other) &&
           reinterpret_cast<uintptr_t>(other.data) < end_of(*this);
}

bool View::is_same(const View &other) const {
    if (data != other.data || dtype_word() != other.dtype_word() || shape.rank != other.shape.rank)
        return false;
    for (int dim = 0; dim < shape.rank; ++dim) {
        if (shape.sizes[dim] != other.shape.sizes[dim]) return false;
        if (shape.sizes[dim] != 1 && shape.strides[dim] != other.shape.strides[dim]) return false;
    }
    return true;
}

Torch::Torch(PyObject *probes) {
    const auto named = [&](const char *name) { return attribute(probes, name); };
    exchange_ = static_cast<const dlpack::Exchange *>(
        PyCapsule_GetPointer(named("exchange"), dlpack::capsule_name));
    if (!exchange_) throw PythonError{};
    while (exchange_->major_version > 1 && exchange_->older) exchange_ = exchange_->older;
    if (exchange_->major_version != 1 || !exchange_->view)
        throw Failure(PC_FAILED, "expected torch to offer DLPack 1, got DLPack " +
                                     std::to_string(exchange_->major_version));
    tensor_type_ = named("tensor_type");
    parameter_type_ = named("parameter_type");
    dtype_type_ = named("dtype_type");
    requires_grad_ = attribute(tensor_type_, "requires_grad");
    get_property_ =
        reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(+requires_grad_), Py_tp_descr_get));
    if (!get_property_) throw Failure(PC_FAILED, "expected Tensor.requires_grad to be a property");
    allocate_ = Probe(named("allocate"));
    zero_ = from_integer(0);
    for (const Ref &watcher : items_of(named("watchers"))) watchers_.emplace_back(watcher);
    for (const Ref &variable : items_of(named("variables"))) {
        const std::vector<Ref> parts = items_of(variable);
        variables_.push_back({parts.at(0), parts.at(1), parts.at(2)});
    }
    threads_ = Probe(named("threads"));
    is_grad_enabled_ = Probe(named("is_grad_enabled"));
    is_inference_mode_ = Probe(named("is_inference_mode"));
    const auto method = [&](const char *name) {
        return Probe(attribute(tensor_type_, name), attribute(named("any_tensor"), name));
    };
    is_inference_ = method("is_inference");
    is_negated_ = method("is_neg");
    storage_offset_ = method("storage_offset");
    is_copy_on_write_ = Probe(named("is_copy_on_write"));
    const auto find = [&](auto &getter, const char *name) {
        const int64_t address =
            to_integer(invoke(named("symbol"), Ref::own(PyUnicode_FromString(name))));
        getter = reinterpret_cast<std::remove_reference_t<decltype(getter)>>(address);
    };
    find(get_.rank, "aoti_torch_get_dim");
    find(get_.sizes, "aoti_torch_get_sizes");
    find(get_.strides, "aoti_torch_get_strides");
    find(get_.dtype, "aoti_torch_get_dtype");
    find(get_.device_type, "aoti_torch_get_device_type");
    find(get_.data, "torch_get_const_data_ptr");
    increment_versions_ = Probe(named("increment_versions"));
}

bool Torch::is_watched() const {
    for (const Probe &watcher : watchers_)
        if (const Ref answer = watcher(); answer != zero_ && is_true(answer)) return true;
    for (const Variable &variable : variables_)
        if (PyDict_GetItemWithError(variable.globals, variable.name) != variable.quiet) return true;
    return false;
}

bool Torch::requires_grad(PyObject *tensor) const {
    return is_true(Ref::own(get_property_(requires_grad_, tensor, nullptr)));
}

bool Torch::may_be_protected(PyObject *tensor) const {
    return (requires_grad(tensor) && is_grad_enabled()) ||
           (is_true(is_inference_(tensor)) && !is_true(is_inference_mode_()));
}

bool Torch::export_view(PyObject *tensor, View &view) const {
    dlpack::Tensor exported;
    if (without_unwinding([&] { return exchange_->view(tensor, &exported); })) throw PythonError{};
    view.shape = {exported.rank, exported.sizes, exported.strides};
    view.data =
        reinterpret_cast<char *>(reinterpret_cast<uintptr_t>(exported.data) + exported.byte_offset);
    view.dtype = exported.dtype;
    return exported.device_type == dlpack::cpu;
}

dlpack::Dtype Torch::dtype_of(PyObject *tensor, int32_t code) const {
    if (!dtypes_[code].bits) {
        const int64_t zero = 0;
        const Ref empty = from_integers(&zero, 1), dtype = attribute(tensor, "dtype");
        View example;
        export_view(allocate(Ref::own(PyTuple_Pack(3, +empty, +empty, +dtype))), example);
        dtypes_[code] = example.dtype;
    }
    return dtypes_[code];
}

bool Torch::read_only_view(PyObject *tensor, View &view) const {
    constexpr int32_t cpu = 0;
    void *const handle = handle_of(tensor);
    int64_t rank, *sizes, *strides;
    int32_t code, device_type;
    if (get_.device_type(handle, &device_type) || device_type != cpu || get_.dtype(handle, &code) ||
        size_t(code) >= std::size(dtypes_))
        return false;
    view.dtype = dtype_of(tensor, code);
    if (get_.rank(handle, &rank) || get_.sizes(handle, &sizes) || get_.strides(handle, &strides) ||
        get_.data(handle, &view.data))
        return false;
    view.shape = {static_cast<int>(rank), sizes, strides};
    return true;
}

bool Torch::view_for_reading(PyObject *tensor, View &view) const {
    const Storage storage = marks.storage_of(tensor);
    const bool minds_writes =
        storage ? marks.has_materializer(storage) : is_true(is_copy_on_write_(tensor));
    return minds_writes ? read_only_view(tensor, view) : export_view(tensor, view);
}

bool Torch::view(PyObject *object, bool is_written, View &view) const {
    if (!is_tensor(object)) return false;
    try {
        if (is_true(is_negated_(object))) return false;
        if (!(is_written ? export_view(object, view) : view_for_reading(object, view)))
            return false;
    } catch (const PythonError &) {
        // torch raises for a tensor without plain storage, and for a dtype that DLPack lacks.
        if (!PyErr_ExceptionMatches(PyExc_RuntimeError) &&
            !PyErr_ExceptionMatches(PyExc_BufferError))
            throw;
        PyErr_Clear();
        return false;
    }
    const uintptr_t address = reinterpret_cast<uintptr_t>(view.data);
    if (address >= surely_memory || is_empty(view.shape)) return true;
    return address > uintptr_t(to_integer(storage_offset_(object)) * view.element_bytes());
}

char *Torch::address(PyObject *tensor) const {
    View view;
    view_for_reading(tensor, view);
    return view.data;
}

void Torch::note_write(PyObject *tensor) const {
    increment_versions_(Ref::own(PyTuple_Pack(1, tensor)));
}

} // namespace primcache
