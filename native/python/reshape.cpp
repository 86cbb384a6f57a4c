// Turns a program into layouts, bound calls and offsets, for the sizes of one call.
#include "python/program.hpp"

namespace primcache {
namespace {

class Reshaping {
  public:
    Reshaping(const Program &program, const std::vector<Input> &inputs, const Context &context)
        : program_(program), inputs_(inputs), context_(context),
          numbers_(evaluate(program.expressions, [&](int64_t at) { return inputs[at].number; })) {}

    std::shared_ptr<Shaped> finish() {
        tensors_.reserve(inputs_.size() + program_.values.size());
        for (const Input &input : inputs_) add_input(input);
        for (const Value &value : program_.values)
            if (!add(value)) return nullptr;
        return plan_memory(program_, context_.threads, *shaped_) ? shaped_ : nullptr;
    }

  private:
    void add_input(const Input &input) {
        Shaped::Tensor &tensor = tensors_.emplace_back();
        const Shape &shape = input.view.shape;
        tensor.packed_form = input.packed_form;
        if (!shape.is_tensor()) {
            if (input.object) tensor.type = Ref::own(PyObject_Type(input.object));
            return;
        }
        tensor.layout.rank = shape.rank;
        std::copy_n(shape.sizes, shape.rank, tensor.layout.sizes);
        std::copy_n(shape.strides, shape.rank, tensor.layout.strides);
        tensor.home = tensors_.size() - 1;
        tensor.itemsize = input.view.element_bytes();
        tensor.dtype = input.dtype;
    }

    bool add(const Value &value) {
        Layout wanted;
        wanted.rank = value.sizes.size();
        look_up(value.sizes, wanted.sizes);
        if (value.kind == Value::call) return add_call(value, wanted);
        if (value.kind == Value::room) {
            wanted.make_contiguous();
            tensors_.push_back(new_tensor(value.step, wanted));
            return true;
        }

        Shaped::Tensor tensor = tensors_.at(value.operands.at(0));
        const Layout &base = tensor.layout;
        std::optional<Layout> view;
        if (value.kind == Value::arrangement) {
            int64_t starts[Layout::most_dims];
            if (base.rank != int(value.starts.size())) return false;
            look_up(value.starts, starts);
            view = base.arranged_as(wanted, value.dims.data(), value.steps.data(), starts);
        } else {
            if (base.rank < 0) return false;
            if (value.kind == Value::reshaping || base.is_contiguous())
                view = base.viewed_as(wanted);
            if (!view) {
                if (!add_call(value, base)) return false;
                tensor = std::move(tensors_.back());
                tensors_.pop_back();
                view = tensor.layout.viewed_as(wanted);
            }
        }
        if (!view) return false;
        tensor.layout = *view;
        tensors_.push_back(std::move(tensor));
        return true;
    }

    void look_up(const Indices &expressions, int64_t *values) const {
        for (const int64_t expression : expressions) *values++ = numbers_.at(expression);
    }

    // Of `wanted`, only the sizes count.
    bool add_call(const Value &value, Layout wanted) {
        const Value::Step &step = value.step;
        SharedKnown known = find(value, wanted);
        bool is_by_torch = known->is_refused || known->stages || known->converts;
        for (const int64_t operand : value.operands)
            is_by_torch |= operand >= 0 && tensors_[operand].packed_form && !known->format;

        Shaped::Tensor result = new_tensor(step, wanted);
        if (is_by_torch) {
            value.kind == Value::call ? result.layout.make_dense(step.order.data())
                                      : result.layout.make_contiguous();
        } else {
            if (!gives(*known, wanted) || PyTuple_GetItem(known->result_form, 2) != step.dtype)
                return false;
            const Indices strides = to_integers(PyTuple_GetItem(known->result_form, 1));
            std::copy(strides.begin(), strides.end(), result.layout.strides);
        }
        Shaped::Call call{&value, std::move(known), std::move(result), is_by_torch, {}, {}};
        if (step.destination >= 0 && !redirect(call, tensors_.at(step.destination))) return false;
        tensors_.push_back(call.result);
        shaped_->calls.push_back(std::move(call));
        return true;
    }

    Shaped::Tensor new_tensor(const Value::Step &step, Layout layout) const {
        layout.offset = 0;
        return {layout, int64_t(tensors_.size()), step.itemsize, step.dtype, {}, {}};
    }

    // A call must write to an input that is its destination. It may pass over a room, and is then
    // copied there by the concatenation.
    bool redirect(Shaped::Call &call, const Shaped::Tensor &destination) const {
        const Layout &layout = destination.layout, &own = call.result.layout;
        const Known::Loops *const loops = call.known->loops.get();
        if (!std::equal(own.sizes, own.sizes + own.rank, layout.sizes, layout.sizes + layout.rank))
            return false;
        if (destination.home < program_.input_count) {
            if (call.is_by_torch || !layout.is_contiguous()) return false;
        } else if (!call.is_by_torch &&
                   !std::equal(own.strides, own.strides + own.rank, layout.strides)) {
            if (!loops || !loops->writes_any_strides) return true;
            Shape shapes[PC_RESULT + 1];
            shaped_->list_operands(*call.value, shapes);
            shapes[PC_RESULT] = layout.shape();
            call.nest = std::make_unique<Nest>(loops->nest(shapes));
        }
        call.result = destination;
        return true;
    }

    static bool gives(const Known &known, const Layout &result) {
        const Indices sizes = to_integers(PyTuple_GetItem(known.result_form, 0));
        return std::equal(sizes.begin(), sizes.end(), result.sizes, result.sizes + result.rank);
    }

    SharedKnown find(const Value &value, const Layout &result) const {
        Shape shapes[PC_RESULT + 1];
        shaped_->list_operands(value, shapes);
        const Words pattern = spell(value, shapes, result, true);
        if (const SharedKnown alike = front.patterns.find(pattern))
            if (SharedKnown known = alike->resized(shapes, result.sizes)) return known;
        const Words exact = spell(value, shapes, result, false);
        if (SharedKnown known = front.learnt.find(exact)) return known;

        const SharedKnown known = learn(value);
        front.learnt.insert(exact, known);
        if (known->loops && known->loops->is_resizable && gives(*known, result))
            front.patterns.insert(pattern, known);
        return known;
    }

    Words spell(const Value &value, const Shape *shapes, const Layout &result,
                bool as_pattern) const {
        Words words = context_.words;
        words.add(value.step.kind);
        for (const int64_t hole : value.step.holes) words.add(numbers_.at(hole));
        for (size_t slot = 0; slot < value.operands.size(); ++slot) {
            if (value.operands[slot] < 0) continue;
            const Shaped::Tensor &operand = tensors_[value.operands[slot]];
            const auto dtype = reinterpret_cast<intptr_t>(+operand.dtype);
            if (operand.packed_form)
                words.add_value(operand.packed_form, front.torch);
            else if (!shapes[slot].is_tensor())
                words.add_identity(operand.type);
            else
                as_pattern ? words.add_pattern(shapes[slot], dtype, false)
                           : words.add_tensor(shapes[slot], dtype);
        }
        for (int dim = 0; dim < result.rank; ++dim)
            words.add(as_pattern ? std::min<int64_t>(result.sizes[dim], 2) : result.sizes[dim]);
        if (as_pattern) words.add(equalities(shapes));
        return words;
    }

    // Which operands agree in each dimension. Attention, for one, is checked and laid out by that.
    static int64_t equalities(const Shape *shapes) {
        int64_t bits = 0;
        for (const Shape *one = shapes; one < shapes + PC_RESULT; ++one)
            for (const Shape *other = shapes; other < one; ++other)
                for (int back = 1; back <= std::min(one->rank, other->rank); ++back)
                    bits = bits << 1 |
                           (one->sizes[one->rank - back] == other->sizes[other->rank - back]);
        return bits;
    }

    SharedKnown learn(const Value &value) const {
        const Ref holes = Ref::own(PyList_New(0));
        for (const int64_t hole : value.step.holes) {
            const Expression &expression = program_.expressions.at(hole);
            const Ref number = expression.operation == Expression::input
                                   ? Ref::share(inputs_.at(expression.first).object)
                                   : from_integer(numbers_[hole]);
            if (PyList_Append(holes, number)) throw PythonError{};
        }
        return Capsule<SharedKnown>::unwrap(invoke(
            front.hooks.learn_step, value.step.record, holes, describe_operands(*shaped_, value),
            from_integer(context_.threads), from_bool(context_.keeps_to_onednn)));
    }

    const Program &program_;
    const std::vector<Input> &inputs_;
    const Context &context_;
    const Indices numbers_;
    const std::shared_ptr<Shaped> shaped_ = std::make_shared<Shaped>();
    std::vector<Shaped::Tensor> &tensors_ = shaped_->tensors;
};

} // namespace

Ref form_of(const Shaped::Tensor &tensor) {
    const Layout &layout = tensor.layout;
    return Ref::own(PyTuple_Pack(3, +from_integers(layout.sizes, layout.rank),
                                 +from_integers(layout.strides, layout.rank), +tensor.dtype));
}

Ref describe_operands(const Shaped &shaped, const Value &value) {
    const Ref described = Ref::own(PyList_New(0));
    for (const int64_t operand : value.operands) {
        const Shaped::Tensor *const tensor = operand < 0 ? nullptr : &shaped.tensors[operand];
        const Ref description = !tensor               ? Ref::share(Py_None)
                                : tensor->home >= 0   ? form_of(*tensor)
                                : tensor->packed_form ? tensor->packed_form
                                                      : tensor->type;
        if (PyList_Append(described, description)) throw PythonError{};
    }
    return described;
}

std::shared_ptr<Shaped> reshape(const Program &program, const std::vector<Input> &inputs,
                                const Context &context) {
    return Reshaping(program, inputs, context).finish();
}

} // namespace primcache
