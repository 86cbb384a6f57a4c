// What a caller passed, without data, as words that can be hashed and compared.
#pragma once

#include <cstring>

#include "python/tensors.hpp"
#include "runtime/key.hpp"

namespace primcache {

class Words {
  public:
    // Whether every argument could be spelled. If not, the call is worked out anew each time.
    bool is_complete() const { return is_complete_; }
    const int64_t *begin() const { return words_; }
    const int64_t *end() const { return words_ + count_; }

    uint64_t hash() const { return hash_; }

    void add(int64_t word) {
        is_complete_ &= count_ < capacity;
        if (!is_complete_) return;
        words_[count_++] = word;
        hash_ +=
            mixed(count_ * 0x9e3779b97f4a7c15, word); // a sum, so that no word waits for the last
    }

    // For an object that lives as long as any signature that has it.
    void add_identity(const void *object) { add(reinterpret_cast<intptr_t>(object)); }

    // Equal values of different types, such as 1, 1.0 and True, get different words.
    void add_value(PyObject *value, const Torch &torch);

    void add_tensor(const Shape &shape, int64_t dtype);

    // Only what a kernel that takes its sizes at run time is chosen by: the dtype, the dimensions
    // of size 1, how the strides rank and which leave gaps. An empty or tangled tensor has none.
    void add_pattern(const Shape &shape, int64_t dtype, bool is_written);

  private:
    static constexpr int capacity = 192;

    int64_t words_[capacity];
    uint64_t hash_ = 0;
    int count_ = 0;
    bool is_complete_ = true;
};

} // namespace primcache
