/* Our own kernels, apart from the matrix products. */
#pragma once

#include "api/plan.h"

/* What our kernels may use under a cap on the instruction set. */
typedef struct {
    pc_isa isa;
    int32_t has_byte_dot;     /* VNNI, on vectors of that set */
    int32_t has_bfloat16_dot; /* AVX512-BF16 */
    int32_t is_emulated;      /* in a build for tests, portable code stands in for all of these */
} pc_features;
pc_features pc_features_up_to(pc_isa max_isa);

/* An operand of a kernel that takes its sizes and strides with each call. A number is first
 * rounded to its dtype. */
typedef struct {
    int32_t slot;
    pc_dtype dtype;
} pc_operand;

/* softmax(source * scale + mask) along the call's axis. A boolean mask replaces what it doesn't
 * keep by minus infinity. */
typedef struct {
    pc_operand source;
    pc_operand scale; /* the number, or absent */
    pc_operand mask;  /* may be absent */
    pc_operand result;
    int32_t is_log;
} pc_softmax;
pc_status pc_add_softmax(pc_plan *plan, const pc_softmax *step);

/* A function, by name, of one operand or two. It computes in float32. */
typedef struct {
    char function[16];
    float parameters[2];
    pc_operand first;
    pc_operand second; /* may be absent */
    pc_operand result;
} pc_pointwise;
pc_status pc_add_pointwise(pc_plan *plan, const pc_pointwise *step);

/* The float32 means of dense rows, then their variances. */
typedef struct {
    pc_dtype dtype;
    pc_place source;
    pc_place moments;
    int64_t rows;
    int64_t columns;
} pc_moments;
pc_status pc_add_moments(pc_plan *plan, const pc_moments *step);

/* Rounds or widens `count` elements between float32 and a 16-bit type. */
typedef struct {
    pc_place source;
    pc_dtype source_dtype;
    pc_place result;
    pc_dtype result_dtype;
    int64_t count;
} pc_convert;
pc_status pc_add_convert(pc_plan *plan, const pc_convert *step);

/* softmax(query key' * scale + mask) value, where a row with no key left is 0. The four are in
 * slots 0 to 3, and end in positions by features; the mask's features are the keys, and it may be
 * absent. Outer dimensions broadcast, and in the last one, several queries in a row may share keys
 * or values. Asks for a repair after NaN, an infinity or a value so large that a sum might
 * overflow. */
typedef struct {
    pc_dtype dtype;
    pc_dtype mask_dtype;
    float scale;
    int32_t is_causal;
} pc_attention;
pc_status pc_add_attention(pc_plan *plan, const pc_attention *step);

/* Normalises over the call's axis and all later dimensions, in which no operand may have gaps. The
 * result is contiguous. It and the weight are float32 or have the source's dtype. */
typedef struct {
    pc_operand source;
    pc_operand weight; /* may be absent */
    pc_operand result;
    float epsilon;
    int32_t rounds_before_weight; /* to the source's dtype */
    int32_t adds_one_to_weight;
} pc_rms_norm;
pc_status pc_add_rms_norm(pc_plan *plan, const pc_rms_norm *step);

/* Over the same rows as pc_rms_norm. The result is contiguous, and has the source's dtype. Asks for
 * a repair as attention does. */
typedef struct {
    pc_operand source;
    pc_place weight; /* this and the bias may be absent */
    pc_place bias;
    pc_dtype parameter_dtype; /* float32 or the source's */
    float epsilon;
} pc_layer_norm;
pc_status pc_add_layer_norm(pc_plan *plan, const pc_layer_norm *step);

/* The source, cos and sin are slots 0 to 2, and have no gaps in their last dimension. Features
 * beyond the width of cos and sin are copied. */
typedef struct {
    pc_dtype dtype;
} pc_rotary;
pc_status pc_add_rotary(pc_plan *plan, const pc_rotary *step);

/* The source, in slot 0, and the result have one layout, without gaps. Asks for a repair as
 * attention does. */
typedef struct {
    int64_t groups;
    int32_t is_channels_last;
    float epsilon;
    pc_dtype dtype;
    pc_dtype parameter_dtype;
    pc_place weight; /* this and the bias may be absent */
    pc_place bias;
} pc_group_norm;
pc_status pc_add_group_norm(pc_plan *plan, const pc_group_norm *step);
