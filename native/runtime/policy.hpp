// Decides whether a call is a hit, a miss or a bypass, and counts it. The GIL guards all of it.
//
// The LRU and the spare plans are Python's, in core/cache.py. This is an index of them, in which
// each use leaves a mark for Python to replay.
#pragma once

#include <vector>

#include "runtime/failure.hpp"
#include "runtime/history.hpp"

namespace primcache {

using SharedPlan = std::shared_ptr<const pc_plan>;

// In the order of OUTCOMES in core/cache.py.
enum Outcome { hit, miss, inplace_bypass, dynamic_bypass, disabled_bypass, outcome_count };

// The settings in force, as `Settings.bits` gives them.
enum Setting {
    routes_to_onednn = 1,
    caches_inplace_calls = 4,
    bypasses_inplace_operators = 8,
    all_are_dynamic = 16,
    none_is_dynamic = 32,
    has_no_capacity = 64,
};

// What the policy needs to know of a signature.
struct Identity {
    Key key;
    Key family;
    bool has_inplace_form = false;
    SharedPlan sizeless_plan; // set where one plan serves every size, so that no call builds any
};

class Policy {
  public:
    int64_t counts[outcome_count] = {};
    History history;

    // Counts nothing. The plan is null if Python must first build one, or enter it in the LRU.
    std::pair<Outcome, SharedPlan> decide(const Identity &call, bool in_place, int settings);

    // Returns whether a key that now enters the LRU has been there before.
    bool lodge(const Key &key, const Key &family, SharedPlan plan, bool is_spare);
    // The caller gets the last references, since dropping one may run Python's code.
    [[nodiscard]] SharedPlan evict(const Key &key);
    [[nodiscard]] std::vector<SharedPlan> clear();

    // The keys that were used since the last time, least recent first.
    std::vector<Key> take_marks();
    // The key and the hits of each plan in the LRU, least recent first.
    std::vector<std::pair<Key, int64_t>> list_cached() const;

  private:
    struct Resident {
        SharedPlan plan;
        std::shared_ptr<Family> family; // null for a spare
        uint64_t last_use = 0;
        int64_t hits = 0;
        bool is_marked = false;
    };

    const SharedPlan &use(const Key &key, Resident &resident);

    std::unordered_map<Key, Resident, Key::Hash> residents_;
    std::vector<Key> marked_;
    uint64_t clock_ = 0;
};

} // namespace primcache
