// The one interface behind which all work is done: oneDNN's kernels, ours, and the moves between.
#pragma once

#include <memory>

#include "runtime/failure.hpp"
#include "runtime/nest.hpp"

namespace primcache {

// What one call gives to the steps of its plan, and what they report back.
struct Frame {
    char *slots[PC_SLOTS] = {};
    char *workspace = nullptr;  // aligned to 64 bytes, and the running step's own
    const Nest *nest = nullptr; // null unless the plan takes its sizes at run time
    pc_watch watch = PC_WATCH_NOTHING;
    bool raised_invalid = false;
    bool needs_repair = false;

    char *at(const pc_place &place) const {
        return place.slot == PC_ABSENT ? nullptr : slots[place.slot] + place.offset;
    }
    float *floats(const pc_place &place) const { return reinterpret_cast<float *>(at(place)); }
};

// Immutable, and safe on any number of threads.
class Step {
  public:
    virtual ~Step() = default;

    // Allocated before any step runs, so that a shortage of memory leaves nothing half written.
    virtual int64_t workspace_bytes(const Nest *) const { return 0; }
    virtual void run(Frame &frame) const = 0;
};

void append(pc_plan *plan, std::unique_ptr<Step> step);

// The body of a pc_add function.
template <typename Kind, typename Spec> pc_status add_step(pc_plan *plan, const Spec *spec) {
    return entry_point([&] {
        append(plan, std::make_unique<Kind>(*spec));
        return PC_OK;
    });
}

} // namespace primcache
