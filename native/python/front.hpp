// The state of the front, and the part of the route that single calls and programs share.
#pragma once

#include "python/known.hpp"
#include "runtime/plan.hpp"

namespace primcache {

// What Python does for a call. `Hooks` in pytorch/dispatch.py says what each one takes.
struct Hooks {
    Ref watched, unusual, learn, resize, differentiate, fall_back, check_writable, share_memory;
    Ref prepare, build, repair, deliver, publish, error_for;
    Ref learn_step, resize_step, run_step, repair_step, buffer_of, tensor_in, new_arena;
};

// The GIL guards all of it.
struct Front {
    Torch torch;
    Hooks hooks;
    Ref unsupported_type, packed_type, packed_form_name, listeners, bits_name, mask_name;
    Ref arenas, arena_name;
    Probe local_override;
    int process_settings = 0;

    Policy policy;
    KnownTable learnt, patterns, resized;
    int64_t generation = 1; // of these tables

    int settings() const;
    bool has_listeners() const { return PyList_Size(listeners) > 0; }
    void forget_signatures();
};

// Never destroyed, since the interpreter is gone by then.
extern Front &front;

// One plan's part in a call or a program.
struct Job {
    SharedKnown known;
    SharedPlan plan;
    Outcome outcome = hit;
    Ref built; // what Python has to tell, if it supplied the plan

    // Finds the plan, or has Python build it, and counts the outcome.
    template <typename Binding> void resolve(bool in_place, int settings, Binding binding) {
        std::tie(outcome, plan) = front.policy.decide(known->identity, in_place, settings);
        if (!plan) {
            built = invoke(front.hooks.build, binding(), from_integer(outcome));
            outcome = static_cast<Outcome>(to_integer(attribute(built, "outcome")));
            plan = to_plan(attribute(built, "plan"));
        }
        ++front.policy.counts[outcome];
    }

    // Without a site, the event has the caller's.
    void publish(PyObject *binding, double seconds, PyObject *site = Py_None) const;
};

// Runs tasks until one meets special values, and leaves `next` at that one. Raises for a failure.
// `is_brief` says that they take less time than handing over the GIL would.
pc_status perform_tasks(Task *&next, Task *end, bool is_timed, bool is_brief = false);

// oneDNN may fail to build a kernel that it has chosen. Python then knows that it is refused.
template <typename Attempt> Ref again_if_refused(Attempt attempt) {
    try {
        return attempt();
    } catch (const PythonError &) {
        if (!PyErr_ExceptionMatches(front.unsupported_type)) throw;
        PyErr_Clear();
    }
    return attempt();
}

// The route of a single call. core/front.py has its contract.
Ref call(PyObject *op, PyObject *operands, PyObject *attributes, PyObject *out, PyObject *inplace);

} // namespace primcache
