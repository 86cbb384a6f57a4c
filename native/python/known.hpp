// All that a call of a known signature needs, and the table in which it is found.
#pragma once

#include <optional>
#include <unordered_map>

#include "python/signature.hpp"
#include "runtime/policy.hpp"

namespace primcache {

// The native half of a `Binding`, whose `Facts` in core/front.py explain these fields.
struct Known {
    // For kernels that take their sizes at run time.
    struct Loops {
        Key steps_key;
        int rank, axis, order[Nest::most_loops];
        bool reads_shapes, is_resizable, writes_any_strides;
        int fixed_dims;
        // By slot, the last `fixed_dims` sizes in the call that Python was asked about.
        int64_t fixed[PC_RESULT + 1][Nest::most_loops];
        Nest to_new_result;
        Nest to_destination;

        Nest nest(const Shape *shapes) const {
            return reads_shapes ? nest_with_shapes(shapes) : nest_of(shapes, order, axis);
        }
    };

    Ref binding;  // null for a resized one, until Python has to be asked about it
    Ref original; // the binding that it was resized from, or its own
    Ref result_form;
    Ref format; // of its packed weight, or null
    Ref flags, flags_then;
    Identity identity;
    std::unique_ptr<Loops> loops;
    unsigned overwrites = 0; // a bit for each operand
    bool is_refused = false, prepares = false, stages = false, converts = false,
         fits_destination = false;

    Known() = default;
    Known(PyObject *binding, PyObject *facts);

    // The same call at other sizes, or null if they don't fit together. `shapes` are by slot, with
    // any destination's in the result's. Steps that read shapes need the sizes of their result too.
    std::shared_ptr<Known> resized(const Shape *shapes, const int64_t *result = nullptr) const;

    bool is_outdated() const;
};

using SharedKnown = std::shared_ptr<Known>;

Key to_key(PyObject *bytes);
Ref from_key(const Key &key);
// Keeps a `Plan` of core/native.py alive. The last reference must be dropped with the GIL.
SharedPlan to_plan(PyObject *plan);

class KnownTable {
  public:
    SharedKnown find(const Words &words) const;
    void insert(const Words &words, SharedKnown known);
    void clear();
    size_t size() const { return rows_.size(); }

  private:
    struct Row {
        std::vector<int64_t> words;
        SharedKnown known;
    };

    // By the words' hash. Of two signatures that collide, the later one replaces the other.
    std::unordered_map<uint64_t, Row> rows_;
};

} // namespace primcache
