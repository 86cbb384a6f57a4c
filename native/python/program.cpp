// Loads a program, and runs it on the tensors of one call.
#include "python/program.hpp"

namespace primcache {
namespace {

// A thread keeps its arena up to this size, since memory that was used before costs no page faults.
constexpr int64_t kept_arena_bytes = int64_t{128} << 20;

Indices indices_in(PyObject *record, const char *name, size_t most = SIZE_MAX) {
    Indices indices = to_integers(attribute(record, name));
    if (indices.size() > most)
        throw Failure(PC_FAILED, "expected at most " + std::to_string(most) + " " + name +
                                     ", got " + std::to_string(indices.size()));
    return indices;
}

int64_t integer_in(PyObject *record, const char *name) {
    return to_integer(attribute(record, name));
}

Value read_value(PyObject *record) {
    const auto dims = [&](const char *name) { return indices_in(record, name, Layout::most_dims); };
    Value value{Value::Kind(integer_in(record, "kind")),
                indices_in(record, "operands", PC_RESULT),
                dims("sizes"),
                dims("dims"),
                dims("steps"),
                dims("starts"),
                {}};
    if (const Ref step = attribute(record, "step"); step != Py_None) {
        const Ref dtype = attribute(step, "dtype");
        value.step = {step,
                      dtype,
                      integer_in(step, "kind"),
                      integer_in(dtype, "itemsize"),
                      integer_in(step, "destination"),
                      integer_in(step, "padded_dim"),
                      indices_in(step, "holes"),
                      indices_in(step, "order")};
    }
    return value;
}

class Run {
  public:
    Run(Program &program, PyObject *given, PyObject *flags)
        : program_(program), given_(given), inputs_(program.input_count),
          settings_(front.settings()),
          context_{front.torch.threads(), bool(settings_ & routes_to_onednn), {}} {
        if (PyTuple_Size(given) != program.input_count)
            throw Failure(PC_FAILED, "expected " + std::to_string(program.input_count) + " inputs");
        context_.words.add(-front.generation); // no single call's words start like this
        context_.words.add(context_.threads << 1 | context_.keeps_to_onednn);
        context_.words.add_value(flags, front.torch);
    }

    Ref perform() {
        if (front.torch.is_watched() || !read_inputs() || !find_shape()) return Ref::share(Py_None);
        read_padding();
        const Ref outputs = find_memory();
        bind();
        for (const int64_t at : program_.written) front.torch.note_write(inputs_[at].object);
        const std::vector<Shaped::Call> &calls = shaped_->calls;
        for (size_t begin = 0, end = 0; begin < calls.size(); begin = ++end) {
            while (end < calls.size() && !calls[end].is_by_torch) ++end;
            run(begin, end);
            if (end < calls.size()) hand_to(front.hooks.run_step, end);
        }
        if (arena_ && arena_bytes_ <= kept_arena_bytes) set_kept_arena(arena_);
        return outputs;
    }

  private:
    bool read_inputs() {
        const Torch &torch = front.torch;
        for (const int64_t at : program_.written) {
            PyObject *const tensor = PyTuple_GetItem(given_, at);
            if (!torch.view(tensor, true, inputs_.at(at).view) || torch.may_be_protected(tensor))
                return false;
        }
        signature_.assign(context_.words.begin(), context_.words.end());
        for (const int64_t at : program_.read) {
            Input &input = inputs_.at(at);
            PyObject *const object = input.object = PyTuple_GetItem(given_, at);
            PyObject *const type = reinterpret_cast<PyObject *>(Py_TYPE(object));
            if (torch.is_tensor(object)) {
                if (!torch.view(object, false, input.view) ||
                    input.view.shape.rank > Layout::most_dims)
                    return false;
                const auto [rank, sizes, strides] = input.view.shape;
                signature_.push_back(input.view.dtype_word() | int64_t{rank} << 32);
                signature_.insert(signature_.end(), sizes, sizes + rank);
                signature_.insert(signature_.end(), strides, strides + rank);
                continue;
            }
            if (type == front.packed_type) {
                input.packed_form = Ref::own(PyObject_GetAttr(object, front.packed_form_name));
            } else if (PyFloat_CheckExact(object)) {
                const double number = PyFloat_AsDouble(object);
                std::memcpy(&input.number, &number, sizeof number);
            } else if (PyLong_Check(object)) {
                input.number = to_integer(object);
            } else if (object != Py_None) {
                return false;
            }
            signature_.insert(signature_.end(), {reinterpret_cast<intptr_t>(type), input.number});
        }
        return true;
    }

    bool find_shape() {
        shaped_ = program_.latest;
        if (shaped_ && shaped_->signature == signature_ && has_same_weights()) return true;
        for (Input &input : inputs_)
            if (input.view.shape.is_tensor()) input.dtype = attribute(input.object, "dtype");
        const std::shared_ptr<Shaped> shaped = reshape(program_, inputs_, context_);
        if (!shaped) return false;
        shaped->signature = std::move(signature_);
        // Dropping the one before may run Python's code, so this call holds it until then.
        shaped_ = shaped;
        const auto before = std::exchange(program_.latest, shaped_);
        return true;
    }

    bool has_same_weights() const {
        for (const int64_t at : program_.read)
            if (PyObject *const form = inputs_[at].packed_form)
                if (PyObject_RichCompareBool(form, shaped_->tensors[at].packed_form, Py_EQ) != 1)
                    return false;
        return true;
    }

    void read_padding() {
        if (program_.kept < 0) return;
        const Layout &flags = shaped_->tensors[program_.kept].layout;
        if (flags.rank != 2 || !flags.is_contiguous()) return;
        kept_.emplace(inputs_[program_.kept].view.data, flags.sizes[0], flags.sizes[1]);
        if (kept_->skipped.empty()) kept_.reset();
    }

    const Kept *kept_for(const Shaped::Call &call) const {
        const int64_t dim = call.value->step.padded_dim;
        const Layout &result = call.result.layout;
        const bool fits = kept_ && dim > 0 && result.sizes[dim] == kept_->length &&
                          result.sizes[0] == int64_t(kept_->spans.size());
        return fits && (dim > 1 || result.is_contiguous()) ? &*kept_ : nullptr;
    }

    // Gives the outputs.
    Ref find_memory() {
        const Torch &torch = front.torch;
        homes_.resize(shaped_->tensors.size());
        for (const int64_t at : program_.read)
            homes_[at] = {inputs_[at].object, inputs_[at].view.data};
        const Ref outputs = Ref::own(PyTuple_New(program_.outputs.size()));
        for (size_t at = 0; at < program_.outputs.size(); ++at) {
            Ref output = torch.allocate(shaped_->output_forms[at]);
            homes_[shaped_->tensors[program_.outputs[at]].home] = {output, torch.address(output)};
            PyTuple_SetItem(outputs, at, output.release());
        }
        if (shaped_->arena_bytes > 0) {
            char *const start = borrow_arena();
            for (size_t home = 0; home < homes_.size(); ++home)
                if (const int64_t offset = shaped_->arena_offsets[home]; offset >= 0)
                    homes_[home] = {arena_, start + offset, offset};
        }
        return outputs;
    }

    // It is taken away from the thread, since a hook may run another program meanwhile.
    char *borrow_arena() {
        View view;
        arena_ = Ref::own(PyObject_GetAttr(front.arenas, front.arena_name));
        set_kept_arena(Py_None);
        if (!front.torch.view(arena_, false, view) || view.shape.sizes[0] < shaped_->arena_bytes) {
            arena_ = Ref();
            arena_ = invoke(front.hooks.new_arena, from_integer(shaped_->arena_bytes));
            front.torch.view(arena_, false, view);
        }
        arena_bytes_ = view.shape.sizes[0];
        return view.data;
    }

    static void set_kept_arena(PyObject *arena) {
        if (PyObject_SetAttr(front.arenas, front.arena_name, arena)) throw PythonError{};
    }

    char *address_of(const Shaped::Tensor &tensor) const {
        return homes_[tensor.home].data + tensor.layout.offset * tensor.itemsize;
    }

    // Every plan is found before any runs, so that a failure leaves nothing half written.
    void bind() {
        const std::vector<Shaped::Call> &calls = shaped_->calls;
        jobs_.resize(calls.size());
        tasks_.resize(calls.size());
        for (size_t at = 0; at < calls.size(); ++at) {
            const Shaped::Call &call = calls[at];
            Job &job = jobs_[at];
            Task &task = tasks_[at];
            job.known = call.known;
            if (call.is_by_torch) continue;
            const double start = is_observed_ ? seconds_now() : 0;
            for (size_t slot = 0; slot < call.value->operands.size(); ++slot)
                if (const int64_t operand = call.value->operands[slot]; operand >= 0)
                    bind_operand(task, slot, operand, *call.known);
            task.slots[PC_RESULT] = address_of(call.result);
            if (call.known->loops) task.nest = &call.known->loops->to_new_result;
            if (call.nest) task.nest = call.nest.get();
            task.chain = call.chain.get();
            task.kept = kept_for(call);
            job.resolve(false, settings_, [&] { return binding_of(at); });
            task.plan = job.plan.get();
            if (is_observed_) task.seconds = seconds_now() - start;
        }
    }

    void bind_operand(Task &task, int slot, int64_t operand, const Known &known) {
        const Shaped::Tensor &tensor = shaped_->tensors[operand];
        if (tensor.home >= 0) {
            task.slots[slot] = address_of(tensor);
        } else if (PyObject *const object = inputs_[operand].object; tensor.packed_form) {
            buffers_.push_back(invoke(front.hooks.buffer_of, object, known.format));
            task.slots[slot] = front.torch.address(buffers_.back());
        } else if (object != Py_None) {
            task.number = static_cast<float>(PyFloat_AsDouble(object));
        }
    }

    Ref binding_of(size_t at) const {
        Known &known = *jobs_[at].known;
        if (!known.binding)
            known.binding = invoke(front.hooks.resize_step, known.original,
                                   describe_operands(*shaped_, *shaped_->calls[at].value),
                                   from_key(known.identity.key));
        return known.binding;
    }

    void run(size_t begin, size_t end) {
        if (begin == end) return;
        Task *const first = tasks_.data();
        for (Task *next = first + begin;
             next != first + end && perform_tasks(next, first + end, is_observed_) != PC_OK; ++next)
            hand_to(front.hooks.repair_step, next - first);
        for (size_t at = begin; is_observed_ && at < end; ++at)
            jobs_[at].publish(binding_of(at), tasks_[at].seconds,
                              attribute(shaped_->calls[at].value->step.record, "site"));
    }

    void hand_to(PyObject *hook, size_t at) const {
        const Shaped::Call &call = shaped_->calls[at];
        const Ref operands = Ref::own(PyList_New(0));
        for (const int64_t operand : call.value->operands) {
            const bool is_given = operand < program_.input_count;
            const Ref object = !is_given     ? tensor_for(shaped_->tensors[operand])
                               : operand < 0 ? Ref::share(Py_None)
                                             : Ref::share(inputs_[operand].object);
            if (PyList_Append(operands, object)) throw PythonError{};
        }
        invoke(hook, call.value->step.record, binding_of(at), operands, tensor_for(call.result));
    }

    Ref tensor_for(const Shaped::Tensor &tensor) const {
        const Home &home = homes_[tensor.home];
        const int64_t offset = home.offset + tensor.layout.offset * tensor.itemsize;
        return invoke(front.hooks.tensor_in, home.owner, from_integer(offset), form_of(tensor));
    }

    struct Home {
        PyObject *owner = nullptr;
        char *data = nullptr;
        int64_t offset = 0; // of `data` in the owner, in bytes
    };

    Program &program_;
    PyObject *given_;
    std::vector<Input> inputs_;
    const int settings_;
    const bool is_observed_ = front.has_listeners();
    Context context_;
    std::vector<int64_t> signature_;
    std::shared_ptr<const Shaped> shaped_;
    std::optional<Kept> kept_;
    std::vector<Home> homes_;
    Ref arena_;
    int64_t arena_bytes_ = 0;
    std::vector<Ref> buffers_; // of the packed weights
    std::vector<Job> jobs_;
    std::vector<Task> tasks_;
};

} // namespace

Program::Program(PyObject *record)
    : input_count(integer_in(record, "input_count")), kept(integer_in(record, "kept")),
      read(indices_in(record, "read")), written(indices_in(record, "written")),
      outputs(indices_in(record, "outputs")) {
    for (const Ref &each : items_of(attribute(record, "expressions"))) {
        const Indices parts = to_integers(each);
        expressions.push_back({Expression::Operation(parts.at(0)), parts.at(1), parts.at(2)});
    }
    for (const Ref &each : items_of(attribute(record, "values")))
        values.push_back(read_value(each));
}

Ref load_program(PyObject *record) { return Capsule<Program>::wrap(Program(record)); }

Ref run_program(PyObject *capsule, PyObject *inputs, PyObject *flags) {
    Program &program = Capsule<Program>::unwrap(capsule);
    return again_if_refused([&] { return Run(program, inputs, flags).perform(); });
}

} // namespace primcache
