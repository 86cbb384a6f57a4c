// Working memory for one call. A thread keeps its block for the next call, up to a bound.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace primcache {

class Scratch {
  public:
    static constexpr int64_t kept_bytes = int64_t{32} << 20;

    static constexpr int64_t aligned(int64_t bytes) { return (bytes + 63) / 64 * 64; }

    explicit Scratch(int64_t bytes) {
        if (bytes == 0) return;
        thread_local Block kept;
        Block &block = bytes <= kept_bytes ? kept : own_;
        if (block.bytes < bytes) {
            block = {};
            void *memory = nullptr;
            if (posix_memalign(&memory, 4096, bytes) != 0) throw std::bad_alloc();
            block.memory.reset(static_cast<char *>(memory));
            block.bytes = bytes;
        }
        data_ = block.memory.get();
    }

    char *data() const { return data_; }

  private:
    struct Free {
        void operator()(char *memory) const { std::free(memory); }
    };
    struct Block {
        std::unique_ptr<char, Free> memory;
        int64_t bytes = 0;
    };

    Block own_;
    char *data_ = nullptr;
};

} // namespace primcache
