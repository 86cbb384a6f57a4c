#include "onednn/library.hpp"

#include <string_view>

#include <dlfcn.h>
#include <omp.h>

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

struct Closer {
    void operator()(void *handle) const { dlclose(handle); }
};
using Handle = std::unique_ptr<void, Closer>;

Dl_info owner_of(void *address) {
    Dl_info owner{"", nullptr, nullptr, nullptr};
    dladdr(address, &owner);
    return owner;
}

// A libdnnl calls its own exported functions through the global scope, so it would run those of
// another that is there, from its constructors on. Only our copy is immune: see copy_library.py.
void check_global_scope(const char *path) {
    const std::string_view whole = path;
    if (whole.substr(whole.rfind('/') + 1) == PC_PRIVATE_LIBRARY) return;
    void *const global = dlsym(RTLD_DEFAULT, "dnnl_version");
    if (!global) return;
    const Handle present(dlopen(path, RTLD_NOW | RTLD_NOLOAD));
    if (present && dlsym(present.get(), "dnnl_version") == global) return;
    throw Failure(PC_FAILED, std::string("expected no other oneDNN in the global scope, found ") +
                                 owner_of(global).dli_fname + ", whose functions it would call");
}

// Threads that one runtime starts are all number 0 of 1 to another, so work is skipped or done
// twice. This extension is loaded after torch, and has bound to torch's runtime.
void check_openmp(void *handle) {
    const Dl_info torchs = owner_of(reinterpret_cast<void *>(&omp_get_max_threads));
    const std::string expected =
        std::string("expected torch's OpenMP runtime, ") + torchs.dli_fname + ", found ";
    if (!dlsym(handle, "omp_get_thread_num"))
        throw Failure(PC_FAILED, expected + "that it links to no shared one");
    for (const char *name : {"omp_get_thread_num", "GOMP_parallel", "__kmpc_fork_call"}) {
        void *const linked = dlsym(handle, name);
        if (!linked) continue;
        void *const global = dlsym(RTLD_DEFAULT, name);
        const Dl_info used = owner_of(global ? global : linked);
        if (used.dli_fbase != torchs.dli_fbase)
            throw Failure(PC_FAILED, expected + used.dli_fname + "; two give wrong results");
    }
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
        check_global_scope(path);
        void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (!handle) throw Failure(PC_FAILED, dlerror());
        OneDnn loaded{};
        bind(handle, "dnnl_version", loaded.version);
        const dnnl_version_t &version = *loaded.version();
        check_build(version);
        check_openmp(handle);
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
