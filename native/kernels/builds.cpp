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

pc_status pc_add_moments(pc_plan *plan, const pc_moments *step) { return add_build(plan, *step); }
pc_status pc_add_pointwise(pc_plan *plan, const pc_pointwise *step) {
    return add_build(plan, *step);
}
pc_status pc_add_softmax(pc_plan *plan, const pc_softmax *step) { return add_build(plan, *step); }
pc_status pc_add_rotary(pc_plan *plan, const pc_rotary *step) { return add_build(plan, *step); }
pc_status pc_add_stream(pc_plan *plan, const pc_stream *step) { return add_build(plan, *step); }
pc_status pc_add_winograd(pc_plan *plan, const pc_winograd *step) { return add_build(plan, *step); }

pc_status pc_add_convert(pc_plan *plan, const pc_convert *step) { return add_build(plan, *step); }
pc_status pc_add_pack(pc_plan *plan, const pc_pack *step) { return add_build(plan, *step); }
pc_status pc_add_product(pc_plan *plan, const pc_product *step) { return add_build(plan, *step); }
pc_status pc_add_quantize(pc_plan *plan, const pc_quantize *step) { return add_build(plan, *step); }
pc_status pc_add_rescale(pc_plan *plan, const pc_rescale *step) { return add_build(plan, *step); }

int64_t pc_matrix_bytes(const pc_matrix *matrix) { return Matrix(*matrix).bytes(); }
int64_t pc_matrix_tail(const pc_matrix *matrix) { return Matrix(*matrix).tail(); }
int64_t pc_rotated_size(int64_t inner) { return rotated_size(inner); }
pc_status pc_add_attention(pc_plan *plan, const pc_attention *step) {
    return add_build(plan, *step);
}
pc_status pc_add_group_norm(pc_plan *plan, const pc_group_norm *step) {
    return add_build(plan, *step);
}
pc_status pc_add_rms_norm(pc_plan *plan, const pc_rms_norm *step) { return add_build(plan, *step); }
