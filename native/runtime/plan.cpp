#include "runtime/plan.hpp"

#include <vector>

#include "runtime/scratch.hpp"
#include "runtime/special.hpp"
#include "runtime/step.hpp"
#include "runtime/threads.hpp"

struct pc_plan {
    pc_outline outline;
    std::vector<pc_scan> scans;
    std::vector<std::unique_ptr<primcache::Step>> steps;
};

namespace primcache {
namespace {

class Execution {
  public:
    Execution(const pc_plan &plan, const Arguments &arguments)
        : plan_(plan), bytes_(plan.outline.slot_bytes), number_(arguments.number) {
        std::copy_n(arguments.slots, PC_RESULT + 1, frame_.slots);
        frame_.slots[PC_NUMBER] = reinterpret_cast<char *>(&number_);
        frame_.nest = arguments.nest;
        for (const auto &step : plan.steps)
            workspace_bytes_ =
                std::max(workspace_bytes_, Scratch::aligned(step->workspace_bytes(frame_.nest)));
    }

    pc_status run() {
        char **const slots = frame_.slots;
        char *const result = slots[PC_RESULT];
        const bool in_place = std::find(slots, slots + PC_RESULT, result) != slots + PC_RESULT;
        const Scratch scratch(scratch_bytes());
        lay_out(scratch.data());
        if (in_place && scans_find_special()) return PC_SPECIAL_UNTOUCHED;

        frame_.watch = in_place ? PC_WATCH_NOTHING : plan_.outline.watch;
        for (const auto &step : plan_.steps) step->run(frame_);
        if (slots[PC_RESULT] != result) copy_bytes(result, slots[PC_RESULT], bytes_[PC_RESULT]);
        return !in_place && needs_repair() ? PC_SPECIAL : PC_OK;
    }

  private:
    bool is_misaligned(int slot) const {
        return reinterpret_cast<uintptr_t>(frame_.slots[slot]) &
               (plan_.outline.alignment[slot] - 1);
    }

    int64_t scratch_bytes() const {
        int64_t bytes = workspace_bytes_ + bytes_[PC_SCRATCH];
        for (int slot = 0; slot <= PC_RESULT; ++slot)
            if (is_misaligned(slot)) bytes += Scratch::aligned(bytes_[slot]);
        return bytes;
    }

    void lay_out(char *free) {
        if (!free) return;
        frame_.workspace = free;
        frame_.slots[PC_SCRATCH] = free += workspace_bytes_;
        free += bytes_[PC_SCRATCH];
        for (int slot = 0; slot <= PC_RESULT; ++slot) {
            if (!is_misaligned(slot)) continue;
            if (slot != PC_RESULT) copy_bytes(free, frame_.slots[slot], bytes_[slot]);
            frame_.slots[slot] = free;
            free += Scratch::aligned(bytes_[slot]);
        }
    }

    bool scans_find_special() const {
        for (const pc_scan &scan : plan_.scans)
            if (has_special(scan, frame_.at(scan.place))) return true;
        return false;
    }

    bool needs_repair() const {
        if (frame_.needs_repair) return true;
        if (frame_.watch == PC_WATCH_FILTERS && !frame_.raised_invalid) return false;
        return (frame_.watch == PC_WATCH_DECIDES && frame_.raised_invalid) || scans_find_special();
    }

    const pc_plan &plan_;
    const int64_t *bytes_;
    float number_;
    int64_t workspace_bytes_ = 0;
    Frame frame_;
};

} // namespace

void append(pc_plan *plan, std::unique_ptr<Step> step) { plan->steps.push_back(std::move(step)); }

pc_status run_plan(const pc_plan &plan, const Arguments &arguments) noexcept {
    return entry_point([&] { return Execution(plan, arguments).run(); });
}

} // namespace primcache

using namespace primcache;

pc_status pc_plan_create(const pc_outline *outline, pc_plan **plan) {
    return entry_point([&] {
        *plan = new pc_plan{*outline, {outline->scans, outline->scans + outline->scan_count}, {}};
        return PC_OK;
    });
}

void pc_plan_free(pc_plan *plan) {
    const CallInProgress call;
    delete plan;
}
