// The objects in which oneDNN wants a call's pointers. Making them costs more than a small kernel.
#pragma once

#include <atomic>

#include "onednn/library.hpp"

namespace primcache {

// The arguments of one execution. They belong to one call at a time, which binds every one anew.
class Wrappers {
  public:
    void bind(int index, int id, const_dnnl_memory_desc_t layout, const void *address) {
        void *const data = const_cast<void *>(address); // oneDNN has one type for all arguments
        if (memories_[index])
            return check(dnnl.memory_set_data_handle(memories_[index].get(), data),
                         "pass a tensor");
        dnnl_memory_t memory;
        check(dnnl.memory_create(&memory, layout, dnnl.engine, data), "wrap a tensor");
        memories_[index].reset(memory);
        arguments_[index] = {id, memory};
    }

    const dnnl_exec_arg_t *arguments() const { return arguments_; }

  private:
    static constexpr int most_arguments = 8;
    Owned<dnnl_memory, &OneDnn::memory_destroy> memories_[most_arguments];
    dnnl_exec_arg_t arguments_[most_arguments];
};

// Keeps one set between calls. A call that finds another using it makes its own.
class IdleWrappers {
  public:
    ~IdleWrappers() { delete idle_.load(); }

    std::unique_ptr<Wrappers> take() {
        Wrappers *idle = idle_.exchange(nullptr);
        return idle ? std::unique_ptr<Wrappers>(idle) : std::make_unique<Wrappers>();
    }

    void put_back(std::unique_ptr<Wrappers> wrappers) { delete idle_.exchange(wrappers.release()); }

  private:
    std::atomic<Wrappers *> idle_{nullptr};
};

} // namespace primcache
