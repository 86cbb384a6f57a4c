/* Our own matrix products and convolutions, and their packed weights. */
#pragma once

#include "api/kernels.h"
#include "api/onednn.h"

/* A packed weight of `columns` outputs by `inner` inputs. Its bytes are the same for every
 * instruction set and thread count.
 *
 * int8 values are rotated, and come with what each column needs to be scaled back. They stand
 * first, and that tail after them, from pc_matrix_tail on. */
typedef struct {
    pc_dtype dtype; /* a floating type or int8 */
    int64_t columns;
    int64_t inner;
    /* int8 only: the values are dense columns by pc_rotated_size(inner), for oneDNN's product. */
    int32_t is_plain;
} pc_matrix;
int64_t pc_matrix_bytes(const pc_matrix *matrix);
int64_t pc_matrix_tail(const pc_matrix *matrix);
int64_t pc_rotated_size(int64_t inner);

/* Writes `packed` from `plain`, which is columns by inner at any strides. With `unpacks`, it writes
 * `plain`, with the values that a product computes with, or NaN for all of an int8 column that was
 * not finite. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    pc_matrix matrix;
    pc_place packed;
    pc_place plain;
    pc_tensor layout; /* of `plain`: float32, bfloat16 or float16 */
    int32_t unpacks;
} pc_pack;
pc_status pc_add_pack(pc_plan *plan, const pc_pack *step);

/* result = function(sums + bias + residual), in float32 and rounded once. All three have `dtype`,
 * and dense rows. The result overlaps no operand. */
typedef struct {
    pc_dtype dtype;
    pc_place result;
    pc_place bias; /* this and the residual may be absent */
    pc_place residual;
    char function[16]; /* one of pc_pointwise's of one operand, or empty */
    float parameters[2];
} pc_finish;

/* The windows of a convolution over dense, channels-last images. Pairs are height, then width. */
typedef struct {
    int64_t channels; /* 0 if there are no windows */
    int64_t source[2];
    int64_t result[2];
    int64_t window[2];
    int64_t strides[2];
    int64_t dilations[2];
    int64_t pad_before[2];
} pc_windows;

/* Dense rows of `finish.dtype` times a packed matrix, which must not be plain. A row's bits depend
 * neither on the other rows nor on the thread count. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    int64_t rows; /* or -1 for those of each call's result */
    pc_matrix matrix;
    pc_place source;
    pc_place weights;
    pc_finish finish;
    pc_windows windows; /* if there are any, each gives a row. For float32 only */
} pc_product;
pc_status pc_add_product(pc_plan *plan, const pc_product *step);

/* The two ends of an int8 pc_product, for oneDNN's product of uint8 by int8 to stand between. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    int64_t rows;
    int64_t inner;
    pc_dtype dtype;
    pc_place source;
    pc_place values; /* uint8, dense rows by pc_rotated_size(inner) */
    pc_place scales; /* 8 bytes for each row */
} pc_quantize;
pc_status pc_add_quantize(pc_plan *plan, const pc_quantize *step);

/* Refuses an inner size above 131072, whose sums might not fit an int32. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    int64_t rows;
    pc_matrix matrix;
    pc_place sums;   /* int32, dense rows by columns */
    pc_place scales; /* as pc_quantize wrote them */
    pc_place tail;   /* of the matrix */
    pc_finish finish;
} pc_rescale;
pc_status pc_add_rescale(pc_plan *plan, const pc_rescale *step);

/* One float32 row times a packed weight. */
typedef struct {
    pc_isa isa;
    int32_t threads;
    pc_tensor blocks; /* the weights, as pc_kernel_column_blocks gives them */
    int64_t columns;
    pc_place source;
    pc_place result; /* must not overlap an operand */
    pc_place weights;
    pc_place bias; /* this and the residual may be absent */
    pc_place residual;
} pc_stream;
pc_status pc_add_stream(pc_plan *plan, const pc_stream *step);

/* A float32 3x3 convolution of channels-last images, whose activation is none or relu. */
typedef struct {
    pc_isa isa;
    const pc_primitive *convolution;
    /* A one-thread matmul of 16 matrices of `chunk` tiles by channels with 16 of channels by 64. */
    const pc_kernel *kernel;
    int64_t chunk;
    pc_place source;
    pc_place result;
    pc_place weights; /* blocks of 64 outputs, by channel, by tap, by output */
    pc_place bias;
    pc_place residual;
} pc_winograd;
pc_status pc_add_winograd(pc_plan *plan, const pc_winograd *step);
