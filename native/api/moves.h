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

/* Repeats a copy for each of some adjacent int64 indices: the i-th goes from i steps into the
 * source to indices[i] steps into the result. If any is outside [0, limit), it only asks for a
 * repair. */
typedef struct {
    pc_copy copy;
    pc_place indices;
    int64_t length;
    int64_t limit;
    int64_t source_step;
    int64_t result_step;
} pc_indexed_copy;
pc_status pc_add_indexed_copy(pc_plan *plan, const pc_indexed_copy *step);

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
