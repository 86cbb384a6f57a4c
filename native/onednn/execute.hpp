// Runs one kernel on the pointers of one call.
#pragma once

#include "onednn/kernel.hpp"

namespace primcache {

inline dnnl_stream_t own_stream() {
    thread_local Owned<dnnl_stream, &OneDnn::stream_destroy> stream;
    if (!stream) {
        dnnl_stream_t created;
        check(dnnl.stream_create(&created, dnnl.engine, dnnl_stream_in_order), "create a stream");
        stream.reset(created);
    }
    return stream.get();
}

// `locate` gives the address of each argument. `sized` has the arguments at this call's sizes, for
// a kernel that has run-time ones.
template <typename Locate>
void run_kernel(const pc_kernel &kernel, const std::vector<Argument> *sized, void *scratchpad,
                Locate locate) {
    auto wrappers = sized ? std::make_unique<Wrappers>() : kernel.wrappers.take();
    int count = 0;
    for (const Argument &argument : sized ? *sized : kernel.arguments)
        wrappers->bind(count++, argument.id, argument.layout, locate(argument));
    if (kernel.scratchpad_bytes)
        wrappers->bind(count++, DNNL_ARG_SCRATCHPAD, kernel.scratchpad, scratchpad);
    if (kernel.scale_layout)
        wrappers->bind(count++, DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC_1, kernel.scale_layout.get(),
                       &kernel.scale);
    check(
        dnnl.primitive_execute(kernel.primitive.get(), own_stream(), count, wrappers->arguments()),
        "run a kernel");
    if (!sized) kernel.wrappers.put_back(std::move(wrappers));
}

} // namespace primcache
