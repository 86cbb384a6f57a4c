// The mark on a storage that tells whether anyone may have written to it.
//
// Before torch hands out a writable pointer to a storage, it calls that storage's "materializer",
// if it has one, and removes it. torch uses this to copy on write. A mark is a materializer that
// does nothing, so for as long as it is there, no writable pointer has been handed out.
//
// torch's own copy-on-write mark would tell as much, but it is not safe on a user's weight. Two
// threads that clear it at once free it twice, clearing it inside parallel_for is an error,
// resizing leaves it half cleared, and a lazy clone puts it back after a write.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <unordered_map>

#include "python/objects.hpp"

namespace primcache {

// torch's StorageImpl, of which only the fields in `Marks::Fields` are known.
using Storage = char *;

// One unbroken spell of a storage's being marked. Marking it anew ends the spell, so that packing
// one of two weights on a storage can't hide a write from the other.
struct Spell {
    bool is_over = false;
};

// Every member needs the GIL.
class Marks {
  public:
    // Found by experiment in pytorch/storages.py, since we are not compiled against torch.
    struct Fields {
        ptrdiff_t use_count = 0;       // in a TensorImpl and in a StorageImpl
        ptrdiff_t storage = 0;         // in a TensorImpl; all before it is their common header
        ptrdiff_t version_counter = 0; // in a TensorImpl
        ptrdiff_t version = 0;         // in a version counter
        ptrdiff_t materializer = 0;    // in a StorageImpl
        ptrdiff_t is_checked = 0;      // in a StorageImpl: whether torch looks for a materializer
        uintptr_t copy_on_write = 0;
    };

    // Until then, and with all fields 0, nothing is marked and nothing can be.
    void locate(const Fields &fields);

    // Null for a tensor that has none.
    Storage storage_of(PyObject *tensor) const;
    bool is_marked(Storage storage) const;
    // A mark, or torch's own for copying on write.
    bool has_materializer(Storage storage) const;
    void mark(Storage storage);
    // Of a storage that is marked.
    std::shared_ptr<const Spell> spell_of(Storage storage);

    // Of a TensorImpl or a StorageImpl: how many refer to it, and all the rest of it.
    uint32_t use_count(const char *impl) const;
    std::string_view body_of(const char *impl) const;
    bool has_body(const char *impl, std::string_view body) const;
    // Null for an inference tensor.
    const uint32_t *version_of(const char *tensor_impl) const;

  private:
    Fields fields_;
    std::unordered_map<Storage, std::weak_ptr<Spell>> spells_;
};

// The at::Tensor in a tensor's Python object. torch's stable C interface takes this address.
inline void *handle_of(PyObject *tensor) { return tensor + 1; }
inline const char *impl_of(PyObject *tensor) { return *static_cast<char **>(handle_of(tensor)); }

} // namespace primcache
