// The state of the front, and the part of the route that single calls and runs share.
#pragma once

#include "python/known.hpp"
#include "runtime/plan.hpp"

namespace primcache {

// What Python does for a call. `Hooks` in pytorch/dispatch.py says what each one takes.
struct Hooks {
    Ref watched, unusual, learn, resize, differentiate, fall_back, check_writable, share_memory;
    Ref prepare, build, repair, deliver, publish, error_for;
};

// The GIL guards all of it.
struct Front {
    Torch torch;
    Hooks hooks;
    Ref unsupported_type, packed_type, packed_form_name, listeners, bits_name, mask_name;
    Probe local_override;
    int process_settings = 0;

    Policy policy;
    KnownTable learnt, patterns, resized;

    int settings() const;
    bool has_listeners() const { return PyList_Size(listeners) > 0; }
    void forget_signatures();
};

// Never destroyed, since the interpreter is gone by then.
extern Front &front;

// One plan's part in a call or a run.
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

    void publish(PyObject *binding, double seconds) const;
};

// Runs tasks until one meets special values, and leaves `next` at that one. Raises for a failure.
// `is_brief` says that they take less time than handing over the GIL would.
pc_status perform_tasks(Task *&next, Task *end, bool is_timed, bool is_brief = false);

// The routes of primcache._front, whose contracts are in core/front.py.
Ref call(PyObject *op, PyObject *operands, PyObject *attributes, PyObject *out, PyObject *inplace);
Ref signature_of_run(PyObject *tensors, PyObject *inputs);
Ref link_run(PyObject *calls);
void perform_run(PyObject *links, PyObject *known, PyObject *offsets, PyObject *tensors,
                 PyObject *repair);

} // namespace primcache
