// Picks the build of a kernel that its step asks for.
#include "kernels/builds.hpp"
#include "kernels/matrix.hpp"

using namespace primcache;

namespace {

template <typename Spec> pc_status add_build(pc_plan *plan, const Spec &spec) {
    return entry_point([&] {
        if (spec.isa > pc_processor_isa())
            throw Failure(PC_FAILED, "expected an instruction set that this processor has");
#if defined(__x86_64__)
        append(plan, spec.isa == PC_AVX512 ? avx512::make_step(spec)
                     : spec.isa == PC_AVX2 ? avx2::make_step(spec)
                                           : portable::make_step(spec));
#else
        append(plan, portable::make_step(spec));
#endif
        return PC_OK;
    });
}

} // namespace

pc_isa pc_processor_isa(void) {
#if defined(__x86_64__)
#define PC_HAS __builtin_cpu_supports
    // Every processor with these two has F16C, which not every compiler can ask about.
    if (PC_HAS("avx2") && PC_HAS("fma"))
        return PC_HAS("avx512f") && PC_HAS("avx512bw") && PC_HAS("avx512dq") && PC_HAS("avx512vl")
                   ? PC_AVX512
                   : PC_AVX2;
#endif
    return PC_PORTABLE;
}

#define PC_DEFINE(name)                                                                            \
    pc_status pc_add_##name(pc_plan *plan, const pc_##name *step) { return add_build(plan, *step); }
PC_FOR_EACH_KERNEL(PC_DEFINE)

int64_t pc_matrix_bytes(const pc_matrix *matrix) { return Matrix(*matrix).bytes(); }
int64_t pc_matrix_tail(const pc_matrix *matrix) { return Matrix(*matrix).tail(); }
int64_t pc_rotated_size(int64_t inner) { return rotated_size(inner); }
