#include "runtime/plan.hpp"

#include <chrono>
#include <vector>

#include "runtime/chain.hpp"
#include "runtime/scratch.hpp"
#include "runtime/special.hpp"
#include "runtime/step.hpp"
#include "runtime/threads.hpp"

struct pc_plan {
    pc_outline outline;
    std::vector<pc_scan> scans;
    std::vector<std::unique_ptr<primcache::Step>> steps;
    bool is_all_ours = true;
};

namespace primcache {
namespace {

// One task, readied to run.
class Execution {
  public:
    void start(Task &task) {
        plan_ = task.plan;
        std::copy_n(task.slots, PC_RESULT + 1, frame_.slots);
        frame_.slots[PC_NUMBER] = reinterpret_cast<char *>(&task.number);
        frame_.nest = task.nest;
        frame_.kept = task.kept;
        frame_.threads = plan_->outline.threads;
        frame_.findings = &findings_;
        for (const auto &step : plan_->steps) provide(step->needs(frame_));
        if (task.chain) provide(task.chain->needs());
    }

    const Frame &frame() const { return frame_; }
    int threads() const { return threads_; }
    bool was_asked_to_repair() const { return findings_.needs_repair; }

    // Whether there is nothing to it but steps that a team can run.
    bool suits_a_team() const {
        for (int slot = 0; slot <= PC_RESULT; ++slot)
            if (is_misaligned(slot)) return false;
        return plan_->is_all_ours && plan_->scans.empty();
    }

    int64_t scratch_bytes() const {
        int64_t total = workspace_bytes_ + bytes(PC_SCRATCH);
        for (int slot = 0; slot <= PC_RESULT; ++slot)
            if (is_misaligned(slot)) total += Scratch::aligned(bytes(slot));
        return total;
    }

    void lay_out(char *free) {
        if (!free) return;
        frame_.workspace = free;
        frame_.slots[PC_SCRATCH] = free += workspace_bytes_;
        free += bytes(PC_SCRATCH);
        for (int slot = 0; slot <= PC_RESULT; ++slot) {
            if (!is_misaligned(slot)) continue;
            if (slot != PC_RESULT) copy_bytes(free, frame_.slots[slot], bytes(slot));
            frame_.slots[slot] = free;
            free += Scratch::aligned(bytes(slot));
        }
    }

    void run_in(Team &team) const {
        for (const auto &step : plan_->steps) step->run(frame_, team);
    }

    pc_status run_step_by_step(char *scratch) {
        char **const slots = frame_.slots;
        char *const result = slots[PC_RESULT];
        const bool in_place = std::find(slots, slots + PC_RESULT, result) != slots + PC_RESULT;
        lay_out(scratch);
        if (in_place && scans_find_special()) return PC_SPECIAL_UNTOUCHED;

        frame_.watch = in_place ? PC_WATCH_NOTHING : plan_->outline.watch;
        for (const auto &step : plan_->steps)
            with_team(step->needs(frame_).threads, [&](Team &team) { step->run(frame_, team); });
        if (slots[PC_RESULT] != result) copy_bytes(result, slots[PC_RESULT], bytes(PC_RESULT));
        return !in_place && needs_repair() ? PC_SPECIAL : PC_OK;
    }

  private:
    void provide(const Needs &needs) {
        threads_ = std::max(threads_, needs.threads);
        workspace_bytes_ = std::max(workspace_bytes_, Scratch::aligned(needs.workspace_bytes));
    }

    int64_t bytes(int slot) const { return plan_->outline.slot_bytes[slot]; }

    bool is_misaligned(int slot) const {
        return reinterpret_cast<uintptr_t>(frame_.slots[slot]) &
               (plan_->outline.alignment[slot] - 1);
    }

    bool scans_find_special() const {
        for (const pc_scan &scan : plan_->scans)
            if (has_special(scan, frame_.at(scan.place))) return true;
        return false;
    }

    bool needs_repair() const {
        if (findings_.needs_repair) return true;
        const bool raised = findings_.raised_invalid;
        if (frame_.watch == PC_WATCH_FILTERS && !raised) return false;
        return (frame_.watch == PC_WATCH_DECIDES && raised) || scans_find_special();
    }

    const pc_plan *plan_ = nullptr;
    int threads_ = 1;
    int64_t workspace_bytes_ = 0;
    Findings findings_;
    Frame frame_;
};

// Runs executions that all suit a team, and gives how many ended without a call for repair.
int64_t run_together(Execution *executions, Task *tasks, int64_t count, char *scratch,
                     bool is_timed) {
    int threads = 1;
    for (int64_t at = 0; at < count; ++at) {
        executions[at].lay_out(scratch);
        threads = std::max(threads, executions[at].threads());
    }
    int64_t finished = 0;
    with_team(threads, [&](Team &team) {
        const bool keeps_time = is_timed && team.leads();
        int64_t at = 0;
        for (; at < count; ++at) {
            if (const Chain *chain = tasks[at].chain; chain && at + chain->length() <= count) {
                Frame frames[Chain::most_calls];
                for (int64_t link = 0; link < chain->length(); ++link)
                    frames[link] = executions[at + link].frame();
                chain->run(frames, scratch, team, is_timed ? tasks + at : nullptr);
                at += chain->length() - 1;
                continue;
            }
            const double start = keeps_time ? seconds_now() : 0;
            executions[at].run_in(team);
            if (keeps_time) tasks[at].seconds += seconds_now() - start;
            if (executions[at].was_asked_to_repair()) break;
        }
        if (team.leads()) finished = at;
    });
    return finished;
}

pc_status run_all(Task *&next, Task *end, Execution *execution, bool is_timed) {
    int64_t scratch_bytes = 0;
    for (int64_t at = 0; at < end - next; ++at) {
        execution[at].start(next[at]);
        scratch_bytes = std::max(scratch_bytes, execution[at].scratch_bytes());
    }
    const Scratch scratch(scratch_bytes);
    while (next != end) {
        int64_t count = 0;
        while (next + count != end && execution[count].suits_a_team()) ++count;
        if (count > 0) {
            const int64_t finished = run_together(execution, next, count, scratch.data(), is_timed);
            next += finished;
            execution += finished;
            if (finished < count) return PC_SPECIAL;
            continue;
        }
        const double start = is_timed ? seconds_now() : 0;
        const pc_status status = execution++->run_step_by_step(scratch.data());
        if (is_timed) next->seconds += seconds_now() - start;
        if (status != PC_OK) return status;
        ++next;
    }
    return PC_OK;
}

} // namespace

double seconds_now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
}

void append(pc_plan *plan, std::unique_ptr<Step> step) {
    plan->is_all_ours &= !step->starts_own_threads();
    plan->steps.push_back(std::move(step));
}

const Step *only_step(const pc_plan *plan) {
    return plan->steps.size() == 1 && plan->scans.empty() ? plan->steps[0].get() : nullptr;
}

pc_isa isa_of(const pc_plan *plan) { return plan->outline.max_isa; }

pc_status run_tasks(Task *&next, Task *end, bool is_timed) noexcept {
    return entry_point([&] {
        Execution lone;
        std::vector<Execution> several(end - next > 1 ? end - next : 0);
        return run_all(next, end, several.empty() ? &lone : several.data(), is_timed);
    });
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
