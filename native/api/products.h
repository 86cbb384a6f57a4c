/* Our own matrix products and convolutions, and their packed weights. */
#pragma once

#include "api/kernels.h"

/* A packed weight of `columns` outputs by `inner` inputs. Its bytes are the same for every
 * instruction set and thread count.
 *
 * int8 values are rotated, and come with what each column needs to be scaled back. They stand
 * first, and that tail after them, from pc_matrix_tail on. */
typedef struct {
    pc_dtype dtype; /* a floating type or int8 */
    int64_t columns;
    int64_t inner;
} pc_matrix;
int64_t pc_matrix_bytes(const pc_matrix *matrix);
int64_t pc_matrix_tail(const pc_matrix *matrix);
int64_t pc_rotated_size(int64_t inner);

/* Writes `packed` from `plain`, which is columns by inner at any strides. With `unpacks`, it writes
 * `plain`, with the values that a product computes with, or NaN for all of an int8 column that was
 * not finite. */
typedef struct {
    pc_matrix matrix;
    pc_place packed;
    pc_place plain;
    pc_tensor layout; /* of `plain`: float32, bfloat16 or float16 */
    int32_t unpacks;
} pc_pack;
pc_status pc_add_pack(pc_plan *plan, const pc_pack *step);

/* result = function(sums * scale + bias + residual), in float32 and rounded once. All have `dtype`,
 * and dense rows. The result overlaps no operand. */
typedef struct {
    pc_dtype dtype;
    pc_place result;
    pc_place bias; /* this and the residual may be absent */
    pc_place residual;
    char function[16]; /* one of pc_pointwise's of one operand, or empty */
    float parameters[2];
    int32_t has_scale; /* for each column, straight after the bias */
} pc_finish;

/* Slot 0 has dense rows of `finish.dtype`, as many as each call's result, and slot 1 the packed
 * matrix. A row's bits depend neither on the other rows nor on the thread count. */
typedef struct {
    pc_matrix matrix;
    pc_finish finish;
    int32_t uses_dot; /* the instruction for int8, or for bfloat16 by bfloat16 */
} pc_product;
pc_status pc_add_product(pc_plan *plan, const pc_product *step);

/* A convolution as a product whose inputs go by the window's taps, and then by the channels of a
 * group. Its operands have any strides. The result is dense with its channels first, or is a range
 * of the channels of a dense one that has them last. Its sizes imply the padding after the input.
 */
typedef struct {
    pc_product product;
    int32_t rank; /* 1 to 3. The arrays have depth, height and width, whatever the rank */
    int64_t window[3];
    int64_t strides[3];
    int64_t dilations[3];
    int64_t pad_before[3];
    int64_t groups;
    int32_t by_winograd; /* for a 3x3 window at stride 1 on a multiple of 16 channels */
} pc_convolution;
pc_status pc_add_convolution(pc_plan *plan, const pc_convolution *step);

/* All the times of an LSTM's or a GRU's layer, in float32. Every tensor is contiguous.
 *
 * Slot 0 has the products with the input: a row for each time of each sequence, time by time, of
 * directions by gates by hidden units. Slot 1 is the matrix, whose columns go by direction, block
 * of 16 units, gate and unit, and whose last input is the bias. Slot 2 has the first states: hidden
 * and any cell, by directions by sequences by units. Slot 3 may have int64 counts of the sequences
 * at each time, which never rise. The result has a row of directions by units for each of slot 0's,
 * and then the last states. */
typedef struct {
    pc_matrix matrix;
    int32_t is_lstm;
    int32_t directions;
} pc_recurrence;
pc_status pc_add_recurrence(pc_plan *plan, const pc_recurrence *step);

/* The two ends of an int8 pc_product, for oneDNN's product of uint8 by int8 to stand between. */
typedef struct {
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
    int64_t rows;
    pc_matrix matrix;
    pc_place sums;   /* int32, dense rows by columns */
    pc_place scales; /* as pc_quantize wrote them */
    pc_place tail;   /* of the matrix */
    pc_finish finish;
} pc_rescale;
pc_status pc_add_rescale(pc_plan *plan, const pc_rescale *step);
