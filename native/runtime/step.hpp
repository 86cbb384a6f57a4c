// The one interface behind which all work is done: oneDNN's kernels, ours, and the moves between.
#pragma once

#include <memory>
#include <optional>

#include "runtime/failure.hpp"
#include "runtime/kept.hpp"
#include "runtime/nest.hpp"
#include "runtime/team.hpp"

namespace primcache {

// What a call's steps have found out about its values.
struct Findings {
    std::atomic<bool> needs_repair{false};
    bool raised_invalid = false;
};

// What one call gives to the steps of its plan.
struct Frame {
    char *slots[PC_SLOTS] = {};
    char *workspace = nullptr;  // aligned to 64 bytes, and the running step's own
    const Nest *nest = nullptr; // null unless the plan takes its sizes at run time
    const Kept *kept = nullptr; // null unless the call may skip padding
    int threads = 1;            // no team is larger
    pc_watch watch = PC_WATCH_NOTHING;
    Findings *findings = nullptr;
    // In a band of a chain, so many of the lines of padding before the source don't apply.
    int64_t skipped_lines = 0;
    // For a product: the unused elements after each row of the source, residual and result.
    int64_t gaps[PC_RESULT + 1] = {};

    char *at(const pc_place &place) const {
        return place.slot == PC_ABSENT ? nullptr : slots[place.slot] + place.offset;
    }
    float *floats(const pc_place &place) const { return reinterpret_cast<float *>(at(place)); }
    Shape shape(int slot) const { return nest->shape(slot); }

    // Only from inside a loop of the team, so that all its threads see the same afterwards.
    void repair_unless(bool is_plain) const {
        if (!is_plain) findings->needs_repair.store(true, std::memory_order_relaxed);
    }
};

struct Needs {
    int threads = 1; // the frame's, or 1
    // Allocated before any step runs, so that a shortage of memory leaves nothing half written.
    int64_t workspace_bytes = 0;
};

// What a line of a step's result, which is an index of dimension 2, is computed from.
struct Reach {
    unsigned slots; // a bit for each operand that has such lines, or broadcasts along them
    // Line i reads `span` lines of slot 0 from i * stride - before on, and line i of the others.
    int64_t stride = 1, before = 0, span = 1;
    int64_t products = 1; // for each element
    int rank = 0;         // of a batch, for a step that reads shapes
};

// Immutable, and safe on any number of threads.
class Step {
  public:
    virtual ~Step() = default;

    // oneDNN's kernels do. Such a step runs outside any region, and only it may throw.
    virtual bool starts_own_threads() const { return false; }
    // For a step that can compute any band of lines alone, and never asks for a repair.
    virtual std::optional<Reach> reach() const { return std::nullopt; }
    // Reads no pointer of the frame.
    virtual Needs needs(const Frame &frame) const = 0;
    // Each thread of the team calls this.
    virtual void run(const Frame &frame, Team &team) const = 0;
};

void append(pc_plan *plan, std::unique_ptr<Step> step);
// Null unless there is nothing else to the plan.
const Step *only_step(const pc_plan *plan);
// The instruction set that a plan's kernels are built for.
pc_isa isa_of(const pc_plan *plan);

// The body of a pc_add function.
template <typename Kind, typename Spec> pc_status add_step(pc_plan *plan, const Spec *spec) {
    return entry_point([&] {
        append(plan, std::make_unique<Kind>(*spec));
        return PC_OK;
    });
}

} // namespace primcache
