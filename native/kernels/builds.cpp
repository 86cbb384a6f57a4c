// Picks the build of a kernel that the processor and the plan's cap allow.
#include "kernels/builds.hpp"
#include "kernels/formats/matrix.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

using namespace primcache;

namespace {

#if defined(__x86_64__)
// Not every compiler can ask about this by name.
bool has_avx_vnni() {
    unsigned last, leaf, unused;
    return __get_cpuid_count(7, 0, &last, &unused, &unused, &unused) && last >= 1 &&
           __get_cpuid_count(7, 1, &leaf, &unused, &unused, &unused) && leaf >> 4 & 1;
}

pc_features features_up_to(pc_isa max_isa) {
#define PC_HAS __builtin_cpu_supports
    // Every processor with these two has F16C, which not every compiler can ask about.
    if (max_isa < PC_AVX2 || !PC_HAS("avx2") || !PC_HAS("fma")) return {};
#if defined(PC_EMULATES)
    return {max_isa, true, max_isa == PC_AVX512, true};
#endif
    if (max_isa == PC_AVX512 && PC_HAS("avx512f") && PC_HAS("avx512bw") && PC_HAS("avx512dq") &&
        PC_HAS("avx512vl"))
        return {PC_AVX512, PC_HAS("avx512vnni") != 0, PC_HAS("avx512bf16") != 0, false};
    return {PC_AVX2, has_avx_vnni(), false, false};
}
#else
pc_features features_up_to(pc_isa) { return {}; }
#endif

// An instruction that the processor lacks would end the process.
void check(const pc_product &spec, const pc_features &features) {
    const bool has_dot =
        spec.matrix.dtype == PC_INT8 ? features.has_byte_dot : features.has_bfloat16_dot;
    if (spec.uses_dot && !has_dot)
        throw Failure(PC_FAILED, "expected a dot-product instruction, got a processor without");
}
void check(const pc_convolution &spec, const pc_features &features) {
    check(spec.product, features);
}
template <typename Spec> void check(const Spec &, const pc_features &) {}

template <typename Spec> pc_status add_build(pc_plan *plan, const Spec &spec) {
    return entry_point([&] {
        const pc_features features = pc_features_up_to(isa_of(plan));
        check(spec, features);
#if defined(__x86_64__)
        append(plan, features.isa == PC_AVX512 ? avx512::make_step(spec)
                     : features.isa == PC_AVX2 ? avx2::make_step(spec)
                                               : portable::make_step(spec));
#else
        append(plan, portable::make_step(spec));
#endif
        return PC_OK;
    });
}

// No exception may reach a caller in C. Adding a step on such a matrix gives the reason.
int64_t measured(const pc_matrix &matrix, int64_t (Matrix::*size)() const) try {
    return (Matrix(matrix).*size)();
} catch (const Failure &) {
    return 0;
}

} // namespace

pc_features pc_features_up_to(pc_isa max_isa) {
    // Under a hypervisor, asking the processor takes many microseconds.
    static const pc_features known[] = {features_up_to(PC_PORTABLE), features_up_to(PC_AVX2),
                                        features_up_to(PC_AVX512)};
    return known[max_isa];
}

#define PC_DEFINE(name)                                                                            \
    pc_status pc_add_##name(pc_plan *plan, const pc_##name *step) { return add_build(plan, *step); }
PC_FOR_EACH_KERNEL(PC_DEFINE)

int64_t pc_matrix_bytes(const pc_matrix *matrix) { return measured(*matrix, &Matrix::bytes); }
int64_t pc_matrix_tail(const pc_matrix *matrix) { return measured(*matrix, &Matrix::tail); }
int64_t pc_rotated_size(int64_t inner) { return rotated_size(inner); }
