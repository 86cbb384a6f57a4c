// The list of weight formats. weights/panel.hpp says what each one's file holds.
#pragma once

#include "kernels/formats/weights/bfloat16.hpp"
#include "kernels/formats/weights/float16.hpp"
#include "kernels/formats/weights/float32.hpp"
#include "kernels/formats/weights/int8.hpp"

namespace primcache::PC_ISA {

// Both call body with a matrix's dtype as a compile-time constant.

template <typename Body> auto with_widened_format(pc_dtype dtype, Body body) {
    switch (dtype) {
    case PC_FLOAT32: return body(constant<PC_FLOAT32>);
    case PC_BFLOAT16: return body(constant<PC_BFLOAT16>);
    case PC_FLOAT16: return body(constant<PC_FLOAT16>);
    default: throw Failure(PC_FAILED, "expected a weight format, got " + std::to_string(dtype));
    }
}

template <typename Body> auto with_weight_format(pc_dtype dtype, Body body) {
    return dtype == PC_INT8 ? body(constant<PC_INT8>) : with_widened_format(dtype, body);
}

} // namespace primcache::PC_ISA
