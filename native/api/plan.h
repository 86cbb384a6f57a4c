/* A plan is a fixed list of steps over numbered slots. Data pointers come with each call, so any
 * number of threads may run one plan. */
#pragma once

#include <stdint.h>

typedef enum {
    PC_OK,
    PC_SPECIAL,           /* ran, but met values for which the answer must be repaired */
    PC_SPECIAL_UNTOUCHED, /* met such values in place, and so wrote nothing */
    PC_UNIMPLEMENTED,     /* oneDNN has no kernel for the primitive */
    PC_REFERENCE_ONLY,    /* oneDNN has only a reference kernel */
    PC_NO_MEMORY,
    PC_FAILED
} pc_status;

/* Why this thread's last call failed. */
const char *pc_last_error(void);

typedef enum { PC_FLOAT32, PC_BFLOAT16, PC_FLOAT16, PC_BOOL, PC_INT8, PC_UINT8, PC_INT32 } pc_dtype;

/* Rank 0 means absent. A size or stride of -1 is known only at run time. */
typedef struct {
    pc_dtype dtype;
    int32_t rank;
    int64_t sizes[6];
    int64_t strides[6];
} pc_tensor;

/* Slots 0 to 3 are the operands. PC_NUMBER holds the operand that is a number, as one float32. */
typedef enum { PC_ABSENT = -1, PC_RESULT = 4, PC_SCRATCH, PC_NUMBER, PC_SLOTS } pc_slot;

typedef struct {
    int32_t slot;
    int64_t offset;
} pc_place;

/* An element is special if it is NaN, outside [low, high], or nonzero and smaller than tiny. */
typedef struct {
    pc_place place;
    pc_dtype dtype;
    int64_t count;
    float low;
    float high;
    float tiny;
} pc_scan;

/* What the processor's invalid-operation flag says about a plan's oneDNN kernels. */
typedef enum {
    PC_WATCH_NOTHING,
    PC_WATCH_FILTERS, /* unless it is raised, the scans would find nothing that needs repair */
    PC_WATCH_DECIDES  /* if it is raised, the result needs repair */
} pc_watch;

typedef enum { PC_PORTABLE, PC_AVX2, PC_AVX512 } pc_isa;

typedef struct {
    pc_isa max_isa; /* our kernels use the highest up to this that the processor has */
    int32_t threads;
    const pc_scan *scans;
    int32_t scan_count;
    pc_watch watch;
    int64_t slot_bytes[6]; /* of the operands, the result and the scratch memory */
    int32_t alignment[5];  /* an operand or result off this boundary goes through a copy */
} pc_outline;

typedef struct pc_plan pc_plan;

/* A plan gets its steps from the pc_add functions, and must not run before it has them all. */
pc_status pc_plan_create(const pc_outline *outline, pc_plan **plan);
void pc_plan_free(pc_plan *plan);
