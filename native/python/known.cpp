#include "python/known.hpp"

#include <numeric>

namespace primcache {
namespace {

// Larger tensors are left to Python, which knows the limit for each dtype.
constexpr int64_t most_resized_elements = (int64_t{1} << 29) - 1;

// The shapes of a sequence of `Meta`, in which None stands for no tensor.
class Shapes {
  public:
    explicit Shapes(PyObject *given) {
        const std::vector<Ref> metas = items_of(given);
        if (metas.size() > most) throw Failure(PC_FAILED, "expected at most 4 operands");
        for (size_t slot = 0; slot < metas.size(); ++slot) {
            if (metas[slot] == Py_None) continue;
            sizes_[slot] = to_integers(attribute(metas[slot], "shape"));
            strides_[slot] = to_integers(attribute(metas[slot], "strides"));
            shapes_[slot] = {int(sizes_[slot].size()), sizes_[slot].data(), strides_[slot].data()};
        }
    }
    Shapes(const Shapes &) = delete;

    Shape *data() { return shapes_; }

  private:
    static constexpr size_t most = PC_RESULT + 2;

    std::vector<int64_t> sizes_[most], strides_[most];
    Shape shapes_[most];
};

Key with_sizes(Key key, const Nest &nest) {
    key.sized = mixed(key.sized, nest.rank << 8 | (nest.axis + 1));
    for (int loop = 0; loop < nest.rank; ++loop) {
        key.sized = mixed(key.sized, nest.sizes[loop]);
        for (const auto &strides : nest.strides) key.sized = mixed(key.sized, strides[loop]);
    }
    for (const int64_t word : nest.shapes) key.sized = mixed(key.sized, word);
    return key;
}

// `shapes` has the operands' and the new result's.
void measure(Known &known, Shape *shapes, const Shape &destination) {
    Known::Loops &loops = *known.loops;
    loops.to_new_result = loops.nest(shapes);
    known.identity.key = with_sizes(loops.steps_key, loops.to_new_result);
    if (!known.fits_destination) return;
    shapes[PC_RESULT] = destination;
    loops.to_destination = loops.nest(shapes);
}

void read_loops(Known &known, PyObject *given) {
    const std::vector<int64_t> order = to_integers(attribute(given, "order"));
    if (order.size() > Nest::most_loops) throw Failure(PC_FAILED, "expected at most 8 loops");
    Known::Loops &loops = *(known.loops = std::make_unique<Known::Loops>());
    loops.steps_key = known.identity.key;
    loops.rank = order.size();
    loops.axis = to_integer(attribute(given, "axis"));
    loops.reads_shapes = is_true(attribute(given, "reads_shapes"));
    loops.is_resizable = is_true(attribute(given, "is_resizable"));
    loops.writes_any_strides = is_true(attribute(given, "writes_any_strides"));
    loops.fixed_dims = to_integer(attribute(given, "fixed_dims"));
    std::copy(order.begin(), order.end(), loops.order);

    Shapes metas(attribute(given, "metas"));
    Shape *const shapes = metas.data();
    for (int slot = 0; slot <= PC_RESULT; ++slot)
        if (const Shape &shape = shapes[slot]; shape.is_tensor())
            std::copy_n(shape.sizes + shape.rank - loops.fixed_dims, loops.fixed_dims,
                        loops.fixed[slot]);
    measure(known, shapes, shapes[PC_RESULT + 1]);
}

} // namespace

Key to_key(PyObject *bytes) {
    if (PyBytes_Size(bytes) != sizeof(Key)) throw Failure(PC_FAILED, "expected a key of 16 bytes");
    Key key;
    std::memcpy(static_cast<void *>(&key), PyBytes_AsString(bytes), sizeof key);
    return key;
}

Ref from_key(const Key &key) {
    return Ref::own(PyBytes_FromStringAndSize(reinterpret_cast<const char *>(&key), sizeof key));
}

SharedPlan to_plan(PyObject *plan) {
    const auto address = to_integer(attribute(plan, "address"));
    return {std::make_shared<Ref>(Ref::share(plan)), reinterpret_cast<const pc_plan *>(address)};
}

Known::Known(PyObject *given, PyObject *facts) : binding(Ref::share(given)), original(binding) {
    const auto fact = [&](const char *name) { return attribute(facts, name); };
    if (Ref read_flags = fact("flags"); read_flags != Py_None) {
        flags_then = invoke(read_flags);
        flags = std::move(read_flags);
    }
    result_form = fact("result_form");
    is_refused = result_form == Py_None;
    if (is_refused) return;
    identity.key = to_key(fact("key"));
    identity.family = to_key(fact("family"));
    identity.has_inplace_form = is_true(fact("has_inplace_form"));
    for (const int64_t operand : to_integers(fact("overwrites"))) overwrites |= 1u << operand;
    prepares = is_true(fact("prepares"));
    stages = is_true(fact("stages"));
    if (Ref given_format = fact("format"); given_format != Py_None)
        format = std::move(given_format);
    converts = is_true(fact("converts"));
    fits_destination = is_true(fact("fits_destination"));
    if (const Ref given_loops = fact("loops"); given_loops != Py_None) {
        identity.sizeless_plan = to_plan(attribute(given_loops, "plan"));
        read_loops(*this, given_loops);
    }
}

SharedKnown Known::resized(const Shape *given, const int64_t *result) const {
    const int rank = loops->rank, fixed = loops->fixed_dims;
    int64_t sizes[Nest::most_loops], strides[Nest::most_loops], elements = 1;
    std::fill_n(sizes, rank, 1);
    if (loops->reads_shapes) std::copy_n(result, rank, sizes);
    std::copy_n(loops->fixed[PC_RESULT], fixed, sizes + rank - fixed);
    for (int slot = 0; slot <= PC_RESULT; ++slot) {
        const Shape &shape = given[slot];
        if (!shape.is_tensor()) continue;
        const int64_t *const end = shape.sizes + shape.rank;
        const bool is_large =
            std::accumulate(shape.sizes, end, 1.0, std::multiplies()) > most_resized_elements;
        if (is_large || !std::equal(end - fixed, end, loops->fixed[slot])) return nullptr;
        for (int dim = 0; dim < shape.rank - fixed && !loops->reads_shapes; ++dim) {
            int64_t &size = sizes[rank - shape.rank + dim];
            if (size == 1) size = shape.sizes[dim];
            if (shape.sizes[dim] != 1 && shape.sizes[dim] != size) return nullptr;
        }
    }
    for (int position = rank - 1; position >= 0; --position) {
        const int dim = loops->order[position];
        strides[dim] = elements;
        if (sizes[dim] > most_resized_elements / elements) return nullptr;
        elements *= sizes[dim];
    }

    const auto known = std::make_shared<Known>();
    known->result_form =
        Ref::own(PyTuple_Pack(3, +from_integers(sizes, rank), +from_integers(strides, rank),
                              PyTuple_GetItem(result_form, 2)));
    known->original = original;
    known->identity = identity;
    known->prepares = prepares;
    known->format = format;
    known->loops = std::make_unique<Loops>(*loops);
    known->overwrites = overwrites;
    known->fits_destination = fits_destination;
    Shape shapes[PC_RESULT + 1];
    std::copy_n(given, PC_RESULT, shapes);
    shapes[PC_RESULT] = {rank, sizes, strides};
    measure(*known, shapes, given[PC_RESULT]);
    return known;
}

bool Known::is_outdated() const {
    if (!flags) return false;
    const int are_same = PyObject_RichCompareBool(invoke(flags), flags_then, Py_EQ);
    if (are_same < 0) throw PythonError{};
    return !are_same;
}

SharedKnown KnownTable::find(const Words &words) const {
    const auto found = rows_.find(words.hash());
    if (found == rows_.end() || !words.is_complete()) return nullptr;
    const Row &row = found->second;
    const bool is_same = std::equal(row.words.begin(), row.words.end(), words.begin(), words.end());
    return is_same ? row.known : nullptr;
}

// Dropping a row may run Python's code, and so another thread's call: the table is whole by then.
void KnownTable::insert(const Words &words, SharedKnown known) {
    if (!words.is_complete()) return;
    Row row{{words.begin(), words.end()}, std::move(known)};
    std::swap(rows_[words.hash()], row);
}

void KnownTable::clear() {
    decltype(rows_) dropped;
    dropped.swap(rows_);
}

} // namespace primcache
