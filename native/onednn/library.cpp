#include "onednn/library.hpp"

#include <dlfcn.h>

#include "runtime/scratch.hpp"

namespace primcache {

OneDnn dnnl;

namespace {

template <typename Function> void bind(void *handle, const char *name, Function &function) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (!function) throw Failure(PC_FAILED, std::string("expected oneDNN 3.x, found no ") + name);
}

void check_build(const dnnl_version_t &version) {
    if (version.major != 3)
        throw Failure(PC_FAILED, "expected oneDNN 3.x, found " + std::to_string(version.major) +
                                     "." + std::to_string(version.minor));
    if (version.cpu_runtime != DNNL_RUNTIME_OMP)
        throw Failure(PC_FAILED, "expected a oneDNN built for OpenMP (CPU runtime 2), found CPU "
                                 "runtime " +
                                     std::to_string(version.cpu_runtime));
}

} // namespace

void fail(dnnl_status_t status, const char *action) {
    const pc_status ours = status == dnnl_out_of_memory   ? PC_NO_MEMORY
                           : status == dnnl_unimplemented ? PC_UNIMPLEMENTED
                                                          : PC_FAILED;
    throw Failure(ours, std::string("oneDNN could not ") + action + " (status " +
                            std::to_string(status) + ")");
}

} // namespace primcache

using namespace primcache;

pc_status pc_load(const char *path, pc_library *library) {
    return entry_point([&] {
        void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (!handle) throw Failure(PC_FAILED, dlerror());
        OneDnn loaded{};
        bind(handle, "dnnl_version", loaded.version);
        const dnnl_version_t &version = *loaded.version();
        check_build(version);
#define PC_BIND(name) bind(handle, "dnnl_" #name, loaded.name);
        PC_ONEDNN_FUNCTIONS(PC_BIND)
#undef PC_BIND
        const char *(*isa_name)(dnnl_cpu_isa_t);
        bind(handle, "dnnl_cpu_isa2str", isa_name);
        check(loaded.engine_create(&loaded.engine, dnnl_cpu, 0), "create an engine");
        dnnl = loaded;
        wait_for_calls_at_exit();

        *library = {version.major, version.minor, version.patch,
                    isa_name(dnnl.get_effective_cpu_isa()), Scratch::kept_bytes};
        return PC_OK;
    });
}

pc_status pc_set_onednn_capacity(int32_t capacity) {
    return entry_point([&] {
        check(dnnl.set_primitive_cache_capacity(capacity), "resize its cache");
        return PC_OK;
    });
}

int32_t pc_onednn_capacity(void) {
    int capacity = 0;
    dnnl.get_primitive_cache_capacity(&capacity);
    return capacity;
}
