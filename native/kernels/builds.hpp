// Each kernel's file is compiled once for each instruction set, into the namespace PC_ISA.
#pragma once

#include "runtime/step.hpp"

// A kernel NAME has the struct pc_NAME and the function pc_add_NAME in a header of api/.
// clang-format off
#define PC_FOR_EACH_KERNEL(each) \
    each(per_channel) each(resample) each(transposed_convolution) \
    each(attention) each(convert) each(convolution) each(group_norm) each(layer_norm) \
    each(moments) each(pack) each(pointwise) each(product) each(quantize) each(rescale) \
    each(recurrence) each(rms_norm) each(rotary) each(softmax)

#define PC_DECLARE_STEP(name) std::unique_ptr<Step> make_step(const pc_##name &);
namespace primcache::portable { PC_FOR_EACH_KERNEL(PC_DECLARE_STEP) }
namespace primcache::avx2 { PC_FOR_EACH_KERNEL(PC_DECLARE_STEP) }
namespace primcache::avx512 { PC_FOR_EACH_KERNEL(PC_DECLARE_STEP) }
// clang-format on
