/* Steps that move data between kernels. */
#pragma once

#include "api/plan.h"

/* A move is repeated for each cell. Strides are in bytes. */
typedef struct {
    int64_t sizes[3];
    int64_t source[3];
    int64_t result[3];
} pc_grid;

typedef struct {
    pc_place source;
    pc_place result;
    int64_t bytes;
    pc_grid grid;
} pc_copy;
pc_status pc_add_copy(pc_plan *plan, const pc_copy *step);

/* Puts the call's operands side by side along a dimension. One that already lies in its place is
 * not copied. */
typedef struct {
    int32_t dim;
    int32_t itemsize;
} pc_concatenate;
pc_status pc_add_concatenate(pc_plan *plan, const pc_concatenate *step);

/* Slice i of slot 1 along a dimension goes to the slice of the result that the i-th of slot 0's
 * adjacent int64 names. If any is out of range, it only asks for a repair. */
typedef struct {
    int32_t dim;
    int32_t itemsize;
} pc_index_copy;
pc_status pc_add_index_copy(pc_plan *plan, const pc_index_copy *step);

typedef struct {
    pc_place result;
    int64_t bytes;
    pc_grid grid;
    float value; /* unless it is 0, the result is float32 */
} pc_fill;
pc_status pc_add_fill(pc_plan *plan, const pc_fill *step);

/* Adds a float32 mask to float32 scores, or minus infinity where a boolean one is false. */
typedef struct {
    pc_place mask;
    pc_dtype dtype;
    pc_place scores;
    int64_t length;
    pc_grid grid;
} pc_mask;
pc_status pc_add_mask(pc_plan *plan, const pc_mask *step);
