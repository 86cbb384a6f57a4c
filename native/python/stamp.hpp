// What a model's tensors were when a weight was packed from them.
#pragma once

#include <optional>
#include <string>

#include "python/tensors.hpp"

namespace primcache {

// It keeps no tensor alive. Copying, using and destroying one all need the GIL.
class Stamp {
  public:
    // Nothing unless all are plain, and each parameter is None or a Parameter that is marked.
    static std::optional<Stamp> take(PyObject *parameters, PyObject *statistics);
    // The one in an `Entry.stamp`, which lives as long as that object does.
    static const Stamp &of(PyObject *capsule) { return Capsule<Stamp>::unwrap(capsule); }

    // How many tensors it is of: a source's parameters, with each None, and then its statistics.
    size_t size() const { return members_.size(); }
    // Whether the tensor at this position is known to have the values that it had. Takes any
    // object, and runs no Python code. If it is false, ask `registry.current` for a new entry.
    bool holds(size_t position, PyObject *tensor) const;
    // The same for `size()` tensors.
    bool holds(PyObject *const *tensors) const;
    // Most of a check's time goes to waiting for memory that kernels have pushed out of the caches.
    // Call this on several stamps before checking any, and it is waited for all at once.
    void prefetch() const;

  private:
    // One of torch's objects, byte for byte. That is far cheaper than asking torch for each field.
    struct Likeness {
        const char *impl = nullptr;
        uint32_t use_count = 0;
        std::string body;

        static Likeness of(const char *impl);
        bool is_of(const char *present) const;
    };

    // A parameter has a spell, a statistic has a form, and None has neither.
    struct Member {
        std::shared_ptr<const Spell> spell;
        Likeness tensor, storage;
        const uint32_t *counter = nullptr;
        uint32_t version = 0;
        std::vector<int64_t> form;
        std::string values;
    };

    bool add_parameter(PyObject *tensor);
    bool add_statistic(PyObject *tensor);

    std::vector<Member> members_;
};

// core/front.py has the contracts.
Ref take_stamp(PyObject *parameters, PyObject *statistics);
Ref matches_stamp(PyObject *stamp, PyObject *parameters, PyObject *statistics);

} // namespace primcache
