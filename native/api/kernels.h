/* Our own kernels, apart from the matrix products. */
#pragma once

#include "api/plan.h"

typedef enum { PC_PORTABLE, PC_AVX2, PC_AVX512 } pc_isa;

/* The highest that this processor has. A step that asks for more is refused. */
pc_isa pc_processor_isa(void);

/* An operand of a kernel that takes its sizes and strides with each call. A number is first
 * rounded to its dtype. */
typedef struct {
    int32_t slot;
    pc_dtype dtype;
} pc_operand;

/* softmax(source * scale + mask) along the call's axis. A boolean mask replaces what it doesn't
 * keep by minus infinity. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    pc_operand source;
    pc_operand scale; /* the number, or absent */
    pc_operand mask;  /* may be absent */
    pc_operand result;
    int32_t is_log;
} pc_softmax;
pc_status pc_add_softmax(pc_plan *plan, const pc_softmax *step);

/* A function, by name, of one operand or two. It computes in float32. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    char function[16];
    float parameters[2];
    pc_operand first;
    pc_operand second; /* may be absent */
    pc_operand result;
} pc_pointwise;
pc_status pc_add_pointwise(pc_plan *plan, const pc_pointwise *step);

/* The float32 means of dense rows, then their variances. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    pc_dtype dtype;
    pc_place source;
    pc_place moments;
    int64_t rows;
    int64_t columns;
} pc_moments;
pc_status pc_add_moments(pc_plan *plan, const pc_moments *step);

/* Rounds or widens `count` elements between float32 and a 16-bit type. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    pc_place source;
    pc_dtype source_dtype;
    pc_place result;
    pc_dtype result_dtype;
    int64_t count;
} pc_convert;
pc_status pc_add_convert(pc_plan *plan, const pc_convert *step);

/* softmax(query key' * scale + mask) value, where a row with no key left is 0. Each tensor is in
 * the slot of its position here, and has four outer dimensions, then positions, then features; a
 * stride of 0 broadcasts. The mask's features are the keys, and it may be absent. Asks for a repair
 * after NaN, an infinity or a value so large that a sum might overflow. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    pc_tensor query;
    pc_tensor key;
    pc_tensor value;
    pc_tensor mask;
    pc_tensor result;
    float scale;
    int32_t is_causal;
} pc_attention;
pc_status pc_add_attention(pc_plan *plan, const pc_attention *step);

/* Normalises over the call's axis and all later dimensions, in which no operand may have gaps. The
 * result is contiguous. It and the weight are float32 or have the source's dtype. */
typedef struct {
    pc_isa isa;
    int32_t threads;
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
    pc_isa isa;
    int32_t threads;
    pc_operand source;
    pc_place weight; /* this and the bias may be absent */
    pc_place bias;
    pc_dtype parameter_dtype; /* float32 or the source's */
    float epsilon;
} pc_layer_norm;
pc_status pc_add_layer_norm(pc_plan *plan, const pc_layer_norm *step);

/* Reads slots 0 to 2. All four have one dtype and four dimensions, and no gaps in the last.
 * Features beyond the width of cos and sin are copied. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    pc_tensor source;
    pc_tensor cos;
    pc_tensor sin;
    pc_tensor result;
} pc_rotary;
pc_status pc_add_rotary(pc_plan *plan, const pc_rotary *step);

/* The source and the result have one layout, without gaps. Asks for a repair as attention does. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    int64_t images;
    int64_t channels;
    int64_t positions;
    int64_t groups;
    int32_t is_channels_last;
    float epsilon;
    pc_dtype dtype;
    pc_dtype parameter_dtype;
    pc_place source;
    pc_place result;
    pc_place weight; /* this and the bias may be absent */
    pc_place bias;
} pc_group_norm;
pc_status pc_add_group_norm(pc_plan *plan, const pc_group_norm *step);
