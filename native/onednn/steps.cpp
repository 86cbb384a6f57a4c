// The step that is a oneDNN kernel, and the check that follows its layer norm.
#include <limits>

#include "onednn/execute.hpp"
#include "runtime/special.hpp"
#include "runtime/step.hpp"
#include "runtime/threads.hpp"

namespace primcache {
namespace {

class OneDnnStep final : public Step {
  public:
    explicit OneDnnStep(const pc_onednn &spec) : spec_(spec), kernel_(*spec.kernel) {
        if (!spec.actual) return;
        sized_ = kernel_.arguments;
        for (Argument &argument : sized_) {
            const pc_tensor *tensor = argument.id == DNNL_ARG_SRC       ? &spec.actual->source
                                      : argument.id == DNNL_ARG_WEIGHTS ? &spec.actual->weights
                                      : argument.id == DNNL_ARG_DST     ? &spec.actual->result
                                                                        : nullptr;
            if (tensor) argument.layout = layouts_.emplace_back(layout_of(*tensor)).get();
        }
    }

    bool starts_own_threads() const override { return true; }
    Needs needs(const Frame &) const override { return {1, kernel_.scratchpad_bytes}; }

    void run(const Frame &frame, Team &) const override {
        const ThreadCount threads(kernel_.threads);
        const bool is_watched = frame.watch != PC_WATCH_NOTHING && kernel_.kind != PC_REORDER;
        // A flag left by earlier work costs a filter one scan, but would cost a decider a repair.
        if (is_watched && frame.watch == PC_WATCH_DECIDES) take_invalid_flag(kernel_.threads);
        run_kernel(kernel_, sized_.empty() ? nullptr : &sized_, frame.workspace,
                   [&](const Argument &argument) {
                       return frame.at(spec_.*argument.place) + argument.offset;
                   });
        if (is_watched) frame.findings->raised_invalid |= take_invalid_flag(kernel_.threads);
    }

  private:
    pc_onednn spec_;
    const pc_kernel &kernel_;
    std::vector<Argument> sized_; // at the actual sizes, for a kernel that has run-time ones
    std::vector<Layout> layouts_;
};

// Finds a row that is so far from zero, for its spread, that a float32 mean can't centre it.
class CheckMoments final : public Step {
  public:
    explicit CheckMoments(const pc_check_moments &spec) : spec_(spec) {}

    Needs needs(const Frame &) const override { return {}; }

    void run(const Frame &frame, Team &team) const override {
        team.for_each(1, 1, [&](int64_t, int64_t) { frame.repair_unless(are_near_zero(frame)); });
    }

  private:
    bool are_near_zero(const Frame &frame) const {
        constexpr float largest_mean_in_deviations = 8;
        constexpr float limit = largest_mean_in_deviations * largest_mean_in_deviations;
        const float *const means = frame.floats(spec_.moments), *const variances =
                                                                    means + spec_.rows;
        int found = 0;
        for (int64_t row = 0; row < spec_.rows; ++row)
            found |= !(means[row] * means[row] < limit * (variances[row] + spec_.epsilon)) |
                     !(variances[row] <= std::numeric_limits<float>::max());
        return !found;
    }

    pc_check_moments spec_;
};

} // namespace
} // namespace primcache

using namespace primcache;

pc_status pc_add_onednn(pc_plan *plan, const pc_onednn *step) {
    return add_step<OneDnnStep>(plan, step);
}

pc_status pc_add_check_moments(pc_plan *plan, const pc_check_moments *step) {
    return add_step<CheckMoments>(plan, step);
}
