// A program: many calls, with their sizes left open. core/program.py explains each field.
#pragma once

#include "python/front.hpp"
#include "runtime/chain.hpp"
#include "runtime/expressions.hpp"
#include "runtime/layout.hpp"

namespace primcache {

using Indices = std::vector<int64_t>;

struct Value {
    enum Kind { arrangement, reshaping, contiguous, call, room };

    struct Step {
        Ref record, dtype;
        int64_t kind = 0, itemsize = 0, destination = -1, padded_dim = -1;
        Indices holes, order;
    };

    Kind kind;
    Indices operands, sizes, dims, steps, starts;
    Step step;
};

// One of the objects that a program is called with, as far as the program reads it.
struct Input {
    PyObject *object = nullptr;
    View view;          // of a tensor
    Ref dtype;          // of a tensor
    Ref packed_form;    // of a packed weight
    int64_t number = 0; // an integer, or the bits of a float
};

// A program at one set of sizes. It holds no pointer to data, and no plan that took any building.
struct Shaped {
    // A value. `home` is the input or the result whose memory it lies in, or -1 for no tensor.
    struct Tensor {
        Layout layout;
        int64_t home = -1, itemsize = 0;
        Ref dtype;
        Ref packed_form;
        Ref type; // of a number or None
    };
    struct Call {
        const Value *value;
        SharedKnown known;
        Tensor result;
        bool is_by_torch;
        std::unique_ptr<Nest> nest;   // for a result that lies in a room
        std::unique_ptr<Chain> chain; // that starts here
    };

    std::vector<int64_t> signature;
    std::vector<Tensor> tensors; // the inputs, then the values
    std::vector<Call> calls;
    std::vector<int64_t> arena_offsets; // by home; -1 outside the arena
    std::vector<Ref> output_forms;
    int64_t arena_bytes = 0;

    void list_operands(const Value &value, Shape *shapes) const {
        for (const int64_t operand : value.operands)
            *shapes++ = operand < 0 ? Shape{} : tensors.at(operand).layout.shape();
    }
};

struct Program {
    explicit Program(PyObject *record);

    int64_t input_count, kept;
    Indices read, written, outputs;
    std::vector<Expression> expressions;
    std::vector<Value> values;
    // Identical blocks take turns with one program, at the same sizes.
    std::shared_ptr<const Shaped> latest;
};

// What besides its inputs decides how a program's calls are solved.
struct Context {
    int64_t threads;
    bool keeps_to_onednn;
    Words words; // of these two, and of torch's flags
};

// Null if the inputs don't suit the program. Runs Python only for a kind of call that is new.
std::shared_ptr<Shaped> reshape(const Program &program, const std::vector<Input> &inputs,
                                const Context &context);

// Finds the chains, gives each output a tensor of its own and every other result a place in the
// arena. False if an output is not all of some step's result.
bool plan_memory(const Program &program, int threads, Shaped &shaped);

// What Python makes an `Operand` of, for each operand of a call.
Ref describe_operands(const Shaped &shaped, const Value &value);
// Sizes, strides and dtype.
Ref form_of(const Shaped::Tensor &tensor);

// The routes of primcache._front, whose contracts are in core/front.py.
Ref load_program(PyObject *record);
Ref run_program(PyObject *program, PyObject *inputs, PyObject *flags);

} // namespace primcache
