#include "python/marks.hpp"

#include <malloc.h>

namespace primcache {
namespace {

using Materializer = void (*)(Storage);

Materializer copy_on_write = nullptr;

void mark_of_plain_storage(Storage) {}
// A storage that its user has cloned lazily must still be copied before a write.
void mark_of_lazy_clone(Storage storage) { copy_on_write(storage); }

// torch's threads clear these fields without the GIL.
template <typename Field> Field load(const char *object, ptrdiff_t offset) {
    return __atomic_load_n(reinterpret_cast<const Field *>(object + offset), __ATOMIC_ACQUIRE);
}

template <typename Field> void store(char *object, ptrdiff_t offset, Field value) {
    __atomic_store_n(reinterpret_cast<Field *>(object + offset), value, __ATOMIC_RELEASE);
}

} // namespace

void Marks::locate(const Fields &fields) {
    fields_ = fields;
    if (fields.copy_on_write) copy_on_write = reinterpret_cast<Materializer>(fields.copy_on_write);
}

Storage Marks::storage_of(PyObject *tensor) const {
    if (!fields_.storage) return nullptr;
    return load<Storage>(impl_of(tensor), fields_.storage);
}

uint32_t Marks::use_count(const char *impl) const {
    return load<uint32_t>(impl, fields_.use_count);
}

std::string_view Marks::body_of(const char *impl) const {
    return {impl + fields_.storage, malloc_usable_size(const_cast<char *>(impl)) - fields_.storage};
}

bool Marks::has_body(const char *impl, std::string_view body) const {
    return std::string_view(impl + fields_.storage, body.size()) == body;
}

const uint32_t *Marks::version_of(const char *tensor_impl) const {
    const char *const counter = load<char *>(tensor_impl, fields_.version_counter);
    return counter ? reinterpret_cast<const uint32_t *>(counter + fields_.version) : nullptr;
}

bool Marks::is_marked(Storage storage) const {
    if (!storage) return false;
    const auto materializer = load<Materializer>(storage, fields_.materializer);
    return (materializer == mark_of_plain_storage || materializer == mark_of_lazy_clone) &&
           load<bool>(storage, fields_.is_checked);
}

bool Marks::has_materializer(Storage storage) const {
    return load<Materializer>(storage, fields_.materializer) != nullptr;
}

void Marks::mark(Storage storage) {
    if (!storage || is_marked(storage)) return;
    if (const auto found = spells_.find(storage); found != spells_.end()) {
        found->second.lock()->is_over = true;
        spells_.erase(found);
    }
    auto *const field = reinterpret_cast<Materializer *>(storage + fields_.materializer);
    Materializer present = load<Materializer>(storage, fields_.materializer);
    const bool is_lazy = present == copy_on_write || present == mark_of_lazy_clone;
    if (present && !is_lazy && present != mark_of_plain_storage) return; // another library's
    const Materializer mark = is_lazy ? mark_of_lazy_clone : mark_of_plain_storage;
    if (__atomic_compare_exchange_n(field, &present, mark, false, __ATOMIC_ACQ_REL,
                                    __ATOMIC_ACQUIRE))
        store(storage, fields_.is_checked, true);
}

std::shared_ptr<const Spell> Marks::spell_of(Storage storage) {
    if (const auto found = spells_.find(storage); found != spells_.end())
        return found->second.lock();
    const std::shared_ptr<Spell> spell(new Spell, [this, storage](Spell *ended) {
        if (!ended->is_over) spells_.erase(storage);
        delete ended;
    });
    spells_.emplace(storage, spell);
    return spell;
}

} // namespace primcache
