// Tells shapes that recur from shapes that keep being new, in bounded memory.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <unordered_map>
#include <utility>

#include "runtime/key.hpp"

namespace primcache {

// Calls that differ only in their activations' sizes and strides.
struct Family {
    Key last_key;
    int64_t new_shapes = 0;
    int64_t calls_since_new = 0;

    // Returns whether the call before this one had the same key.
    bool note_call(const Key &key) {
        const bool follows_itself = last_key == key;
        last_key = key;
        ++calls_since_new;
        return follows_itself;
    }
};

class History {
  public:
    // A family is dynamic once it has brought this many new shapes.
    static constexpr int new_shapes_admitted = 32;
    // After this many calls without a new shape, a family starts counting afresh.
    static constexpr int calls_to_settle = 4096;
    // Consecutive calls count once (a request repeats its shape in every layer) up to this many.
    static constexpr int repeats_to_recur = 256;

    void set_capacity(size_t plans) {
        families_.bound = std::max<size_t>(1024, plans);
        was_cached_.bound = std::max<size_t>(8192, 4 * plans);
    }

    void clear() {
        families_.clear();
        was_cached_.clear();
    }

    const std::shared_ptr<Family> &family(const Key &name) {
        auto [family, is_new] = families_.use(name);
        if (!family) family = std::make_shared<Family>();
        return family;
    }

    // Notes a call whose key is not in the LRU, and says whether it deserves a place there.
    bool admits(const Key &family_name, const Key &key) {
        Family &calls = *family(family_name);
        const bool follows_itself = calls.note_call(key);
        const auto [was_cached, is_new] = was_cached_.use(key);
        if (is_new) {
            if (calls.calls_since_new > calls_to_settle) calls.new_shapes = 0;
            ++calls.new_shapes;
            calls.calls_since_new = 0;
        } else if (!follows_itself || calls.calls_since_new >= repeats_to_recur) {
            return true;
        }
        return calls.new_shapes <= new_shapes_admitted || was_cached;
    }

    // Notes that a key enters or leaves the LRU, and says whether it has been there before.
    bool note_cached(const Key &key) { return std::exchange(was_cached_.use(key).first, true); }

  private:
    // The values of the keys that were used last.
    template <typename Value> class Recent {
      public:
        size_t bound = 1;

        // The key's value, and whether it is new.
        std::pair<Value &, bool> use(const Key &key) {
            if (const auto found = index_.find(key); found != index_.end()) {
                items_.splice(items_.begin(), items_, found->second);
                return {found->second->second, false};
            }
            for (; items_.size() >= bound; items_.pop_back()) index_.erase(items_.back().first);
            items_.emplace_front(key, Value{});
            index_.emplace(key, items_.begin());
            return {items_.front().second, true};
        }

        void clear() {
            index_.clear();
            items_.clear();
        }

      private:
        using Items = std::list<std::pair<Key, Value>>;
        Items items_;
        std::unordered_map<Key, typename Items::iterator, Key::Hash> index_;
    };

    Recent<std::shared_ptr<Family>> families_;
    Recent<bool> was_cached_;
};

} // namespace primcache
