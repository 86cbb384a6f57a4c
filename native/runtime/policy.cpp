#include "runtime/policy.hpp"

#include <map>
#include <optional>

namespace primcache {
namespace {

std::optional<Outcome> forced_bypass(const Identity &call, bool in_place, int settings) {
    if (settings & has_no_capacity) return disabled_bypass;
    if (in_place && !(settings & caches_inplace_calls)) return inplace_bypass;
    if (call.has_inplace_form && settings & bypasses_inplace_operators) return inplace_bypass;
    if (settings & all_are_dynamic) return dynamic_bypass;
    return std::nullopt;
}

} // namespace

std::pair<Outcome, SharedPlan> Policy::decide(const Identity &call, bool in_place, int settings) {
    const auto found = residents_.find(call.key);
    Resident *const resident = found == residents_.end() ? nullptr : &found->second;
    const bool is_cached = resident && resident->family;

    std::optional<Outcome> bypass = forced_bypass(call, in_place, settings);
    if (!bypass && is_cached) {
        resident->family->note_call(call.key);
        ++resident->hits;
        return {hit, use(call.key, *resident)};
    }
    if (!bypass) {
        if (history.admits(call.family, call.key) || settings & none_is_dynamic)
            return {miss, nullptr};
        bypass = dynamic_bypass;
    }
    if (!resident) return {*bypass, call.sizeless_plan};
    // A bypass may borrow a plan from the LRU, but leaves its order alone.
    return {*bypass, is_cached ? resident->plan : use(call.key, *resident)};
}

const SharedPlan &Policy::use(const Key &key, Resident &resident) {
    if (!std::exchange(resident.is_marked, true)) marked_.push_back(key);
    resident.last_use = ++clock_;
    return resident.plan;
}

bool Policy::lodge(const Key &key, const Key &family, SharedPlan plan, bool is_spare) {
    Resident &resident = residents_[key];
    if (!resident.plan) resident.plan = std::move(plan);
    resident.last_use = ++clock_;
    if (is_spare) return false;
    resident.hits += resident.family != nullptr; // another thread's miss came first
    resident.family = history.family(family);
    return history.note_cached(key);
}

SharedPlan Policy::evict(const Key &key) {
    auto node = residents_.extract(key);
    if (!node) return nullptr;
    if (node.mapped().family) history.note_cached(key);
    return std::move(node.mapped().plan);
}

std::vector<SharedPlan> Policy::clear() {
    std::vector<SharedPlan> plans;
    for (const auto &[key, resident] : residents_) plans.push_back(resident.plan);
    residents_.clear();
    marked_.clear();
    history.clear();
    return plans;
}

std::vector<Key> Policy::take_marks() {
    std::vector<std::pair<uint64_t, Key>> marks;
    for (const Key &key : marked_)
        if (const auto found = residents_.find(key);
            found != residents_.end() && std::exchange(found->second.is_marked, false))
            marks.emplace_back(found->second.last_use, key);
    marked_.clear();
    std::sort(marks.begin(), marks.end(), [](auto &a, auto &b) { return a.first < b.first; });
    std::vector<Key> keys;
    for (const auto &mark : marks) keys.push_back(mark.second);
    return keys;
}

std::vector<std::pair<Key, int64_t>> Policy::list_cached() const {
    std::map<uint64_t, std::pair<Key, int64_t>> by_use;
    for (const auto &[key, resident] : residents_)
        if (resident.family) by_use[resident.last_use] = {key, resident.hits};
    std::vector<std::pair<Key, int64_t>> listed;
    for (const auto &each : by_use) listed.push_back(each.second);
    return listed;
}

} // namespace primcache
