/* Our own steps over images, whose sizes and strides come with each call. The source is in slot 0.
 * An array of three has depth, height and width, whatever the rank. */
#pragma once

#include "api/products.h"

typedef enum {
    PC_MAXIMUM,
    PC_AVERAGE,
    PC_ADAPTIVE_AVERAGE,
    PC_NEAREST,
    PC_NEAREST_EXACT,
    PC_LINEAR,
    PC_REFLECT, /* these two only add a border, of `padding` before the source */
    PC_REPLICATE
} pc_sampling;

/* Pooling, interpolation or padding, in float32 and by torch's rules for which positions make up
 * each one of the result. The source may have any strides, and the result has its channels first or
 * last. */
typedef struct {
    pc_sampling sampling;
    pc_dtype dtype;
    int32_t rank;
    int64_t window[3]; /* these four are for a maximum or an average */
    int64_t strides[3];
    int64_t dilations[3];
    int64_t padding[3];
    int32_t counts_padding;
    float divisor;   /* of every average, or 0 for its count */
    float ratios[3]; /* source positions to one of the result, or 0 to go by the sizes */
    int32_t aligns_corners;
    /* Which of torch's loops finds the positions. They round differently. */
    int32_t is_channels_last;
    int32_t fuses;
} pc_resample;
pc_status pc_add_resample(pc_plan *plan, const pc_resample *step);

/* A function of each element and of its channel's parameters. The channels are dimension 1, and the
 * result has no gaps. The source may be the result, and lies like it unless it has 2 to 5
 * dimensions. A parameter has no gaps. */
typedef struct {
    pc_dtype dtype;
    pc_dtype parameter_dtype;
    pc_place statistics; /* the means, then the variances. Without them, it is a PReLU */
    pc_place weight;     /* a PReLU may have one for all channels */
    pc_place bias;
    float epsilon;
    int32_t folds_mean; /* into the bias, which decides what an infinite parameter gives */
} pc_per_channel;
pc_status pc_add_per_channel(pc_plan *plan, const pc_per_channel *step);

/* An ungrouped transposed convolution. Slot 1 has the packed matrix, whose columns go by the
 * window's taps and then by output channel. A matrix without columns makes it depthwise: slot 1 is
 * then torch's weight, at any strides, and gives the window. Layouts are as for pc_resample. */
typedef struct {
    pc_matrix matrix;
    pc_dtype dtype;
    pc_place bias; /* may be absent */
    int32_t rank;
    int64_t window[3];
    int64_t strides[3];
    int64_t dilations[3];
    int64_t padding[3];
} pc_transposed_convolution;
pc_status pc_add_transposed_convolution(pc_plan *plan, const pc_transposed_convolution *step);
