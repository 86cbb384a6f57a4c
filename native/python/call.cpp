// The one route of a single call, whether or not anything records it.
#include "python/front.hpp"

namespace primcache {
namespace {

// Starting afresh keeps hits free of bookkeeping, and resizing a signature again costs little.
constexpr size_t most_resized = 2048;
// Fewer take less time than handing over the GIL would.
constexpr int64_t elements_worth_the_gil = 4096;

class Call {
  public:
    Call(PyObject *op, PyObject *operands, PyObject *attributes, PyObject *out, PyObject *inplace)
        : op_(op), operands_(operands), attributes_(attributes), out_(out), inplace_(inplace),
          count_(PyTuple_Size(operands)) {
        if (count_ < 0) throw PythonError{};
        if (count_ > PC_RESULT) throw Failure(PC_FAILED, "expected at most 4 operands");
        for (int index = 0; index < count_; ++index)
            values_[index] = PyTuple_GetItem(operands, index);
    }

    Ref perform() {
        const Hooks &hooks = front.hooks;
        if (!read_arguments())
            return invoke(hooks.unusual, op_, operands_, attributes_, out_, inplace_);
        job_.known = find();
        const Known &known = *job_.known;
        if (requires_grad_ && front.torch.is_grad_enabled())
            return invoke(hooks.differentiate, binding(), operands_, out_, inplace_);
        if (known.is_refused) return invoke(hooks.fall_back, binding(), operands_, out_, inplace_);

        const bool is_observed = front.has_listeners();
        const double start = is_observed ? seconds_now() : 0;
        const Aliasing aliasing = has_out() ? judge_destination() : Aliasing{};
        const Ref prepared = known.prepares ? prepare() : Ref();
        Ref result = aliasing.allows_direct_write ? aim_at_destination() : aim_at_new_result();
        job_.resolve(aliasing.overlaps, settings_, [&] { return binding(); });
        if (is_observed) task_.seconds = seconds_now() - start;

        pc_status status = run(is_observed);
        if (status == PC_SPECIAL_UNTOUCHED) {
            result = aim_at_new_result();
            status = run(is_observed);
        }
        const double finishing = is_observed ? seconds_now() : 0;
        if (status == PC_SPECIAL) invoke(hooks.repair, binding(), operands_, result);
        if (result == out_)
            front.torch.note_write(out_);
        else if (has_out() || known.converts)
            result = invoke(hooks.deliver, binding(), result, out_);
        if (is_observed) {
            task_.seconds += seconds_now() - finishing;
            job_.publish(binding(), task_.seconds);
        }
        return result;
    }

  private:
    struct Aliasing {
        bool overlaps = false;
        bool allows_direct_write = false;
    };

    bool has_out() const { return out_ != Py_None; }

    // False if any pointer doesn't mean what it seems to, or an operand is of no known kind.
    bool read_arguments() {
        const Torch &torch = front.torch;
        View &destination = views_[PC_RESULT];
        if (has_out() && !torch.view(out_, true, destination)) return false;
        requires_grad_ = has_out() && torch.requires_grad(out_);
        for (int index = 0; index < count_; ++index) {
            PyObject *const value = values_[index];
            if (value == Py_None) continue;
            if (value == out_) {
                views_[index] = destination;
            } else if (torch.is_tensor(value)) {
                if (!torch.view(value, false, views_[index])) return false;
                requires_grad_ = requires_grad_ || torch.requires_grad(value);
            } else if (!is_packed(value) && !read_number(value)) {
                return false;
            }
            task_.slots[index] = views_[index].data;
        }
        settings_ = front.settings();
        threads_ = torch.threads();
        return true;
    }

    static bool is_packed(PyObject *value) {
        return reinterpret_cast<PyObject *>(Py_TYPE(value)) == front.packed_type;
    }

    bool read_number(PyObject *value) {
        if (PyFloat_CheckExact(value)) {
            task_.number = static_cast<float>(PyFloat_AsDouble(value));
            return true;
        }
        if (!PyLong_CheckExact(value) && !PyBool_Check(value)) return false;
        int overflows;
        task_.number = static_cast<float>(PyLong_AsLongLongAndOverflow(value, &overflows));
        return !overflows;
    }

    bool keeps_to_onednn() const { return settings_ & routes_to_onednn; }

    void spell(Words &words, bool as_pattern) const {
        words.add_identity(op_);
        words.add(threads_ << 2 | keeps_to_onednn() << 1 | (inplace_ == Py_True));
        words.add_value(attributes_, front.torch);
        for (int slot = 0; slot <= PC_RESULT; ++slot) {
            const View &view = views_[slot];
            if (view.shape.is_tensor())
                as_pattern ? words.add_pattern(view.shape, view.dtype_word(), slot == PC_RESULT)
                           : words.add_tensor(view.shape, view.dtype_word());
            else if (slot >= count_)
                continue;
            else if (PyObject *const value = values_[slot]; is_packed(value))
                words.add_value(Ref::own(PyObject_GetAttr(value, front.packed_form_name)),
                                front.torch);
            else
                words.add_identity(Py_TYPE(value)); // a number is data
        }
    }

    SharedKnown find() const {
        Words exact;
        spell(exact, false);
        if (SharedKnown known = front.learnt.find(exact); known && !known->is_outdated())
            return known;
        if (SharedKnown known = front.resized.find(exact)) return known;

        Words pattern;
        spell(pattern, true);
        if (const SharedKnown alike = front.patterns.find(pattern)) {
            Shape shapes[PC_RESULT + 1];
            for (int slot = 0; slot <= PC_RESULT; ++slot) shapes[slot] = views_[slot].shape;
            if (SharedKnown known = alike->resized(shapes)) {
                if (front.resized.size() >= most_resized) front.resized.clear();
                front.resized.insert(exact, known);
                return known;
            }
        }
        SharedKnown known = learn();
        front.learnt.insert(exact, known);
        // Only a result that the operands broadcast to can be worked out here.
        if (known->loops && known->loops->is_resizable && !known->loops->reads_shapes &&
            !known->flags)
            front.patterns.insert(pattern, known);
        return known;
    }

    SharedKnown learn() const {
        return Capsule<SharedKnown>::unwrap(invoke(front.hooks.learn, op_, operands_, attributes_,
                                                   out_, inplace_, from_integer(threads_),
                                                   from_bool(keeps_to_onednn())));
    }

    Ref binding() {
        Known &known = *job_.known;
        if (!known.binding)
            known.binding =
                invoke(front.hooks.resize, known.original, operands_, from_key(known.identity.key));
        return known.binding;
    }

    // By addresses, on every call: the in-place bypass is policy, but this is safety.
    Aliasing judge_destination() {
        if (front.torch.may_be_protected(out_)) invoke(front.hooks.check_writable, op_, out_);
        const View &destination = views_[PC_RESULT];
        Aliasing aliasing{false, job_.known->fits_destination};
        for (int index = 0; index < count_; ++index) {
            const View &view = views_[index];
            if (!view.shape.is_tensor() || !view.may_overlap(destination)) continue;
            const bool is_same = view.is_same(destination);
            if (!is_same && !is_true(invoke(front.hooks.share_memory, values_[index], out_)))
                continue;
            aliasing.overlaps = true;
            // A repair reads the operands again, so only a kernel's own in-place form may
            // overwrite.
            aliasing.allows_direct_write &= is_same && job_.known->overwrites >> index & 1;
        }
        return aliasing;
    }

    // Points slots at packed weights and staged copies, which the result keeps alive.
    Ref prepare() {
        Ref tensors = invoke(front.hooks.prepare, job_.known->original, operands_);
        for (int index = 0; index < count_; ++index) {
            PyObject *const tensor = PyList_GetItem(tensors, index);
            if (!tensor) throw PythonError{};
            if (tensor != Py_None) task_.slots[index] = front.torch.address(tensor);
        }
        return tensors;
    }

    Ref aim_at_destination() {
        task_.slots[PC_RESULT] = views_[PC_RESULT].data;
        if (const auto &loops = job_.known->loops) task_.nest = &loops->to_destination;
        return Ref::share(out_);
    }

    Ref aim_at_new_result() {
        Ref result = front.torch.allocate(job_.known->result_form);
        task_.slots[PC_RESULT] = front.torch.address(result);
        if (const auto &loops = job_.known->loops) task_.nest = &loops->to_new_result;
        return result;
    }

    pc_status run(bool is_timed) {
        task_.plan = job_.plan.get();
        // A packed weight, or a tensor that goes by its own shape, may be far larger than the
        // result.
        const Nest *const nest = task_.nest;
        const bool is_brief = nest && nest->shapes.empty() && !job_.known->prepares &&
                              nest->elements() < elements_worth_the_gil;
        Task *next = &task_;
        return perform_tasks(next, &task_ + 1, is_timed, is_brief);
    }

    PyObject *op_, *operands_, *attributes_, *out_, *inplace_;
    int count_;
    PyObject *values_[PC_RESULT];
    View views_[PC_RESULT + 1]; // the operands that are tensors, then any destination
    bool requires_grad_ = false;
    int settings_ = 0;
    int64_t threads_ = 1;
    Job job_;
    Task task_;
};

} // namespace

Ref call(PyObject *op, PyObject *operands, PyObject *attributes, PyObject *out, PyObject *inplace) {
    return again_if_refused([&] { return Call(op, operands, attributes, out, inplace).perform(); });
}

} // namespace primcache
