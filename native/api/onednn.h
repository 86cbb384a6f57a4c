/* Loading oneDNN, choosing its kernels, and the steps that run them. */
#pragma once

#include "api/plan.h"

typedef struct {
    int32_t major;
    int32_t minor;
    int32_t patch;
    const char *isa;
    int64_t kept_scratch_bytes; /* the most that one thread keeps between calls */
} pc_library;

/* Must succeed once before any other call of this file. */
pc_status pc_load(const char *path, pc_library *library);
pc_status pc_set_onednn_capacity(int32_t capacity);
int32_t pc_onednn_capacity(void);

typedef enum {
    PC_ELTWISE,
    PC_BINARY,
    PC_SOFTMAX,
    PC_LAYER_NORM,
    PC_MATMUL,
    PC_INNER_PRODUCT,
    PC_CONVOLUTION,
    PC_DECONVOLUTION,
    PC_POOLING,
    PC_RESAMPLING,
    PC_BATCH_NORM,
    PC_PRELU,
    PC_REORDER
} pc_kind;

/* A oneDNN algorithm by name, such as "eltwise_relu". An empty name means none. */
typedef struct {
    char name[32];
    float alpha;
    float beta;
} pc_algorithm;

/* oneDNN's choice of code for a primitive. */
typedef struct pc_kernel pc_kernel;

typedef struct {
    pc_kind kind;
    int32_t threads;
    pc_tensor source;
    pc_tensor weights; /* oneDNN's second input: of a binary primitive and a norm too */
    pc_tensor bias;
    pc_tensor residual;
    pc_tensor result;
    pc_algorithm algorithm; /* for the products and convolution, the fused activation */
    float scale;            /* of binary's second source, or of a product before the residual */
    float epsilon;
    int32_t reads_moments; /* a layer norm is given them, in place of finding them */
    int64_t window[3];     /* of a pooling */
    int64_t strides[3];
    int64_t dilations[3];
    int64_t pad_before[3];
    int64_t pad_after[3];
    int32_t choose_layout;      /* let oneDNN choose the weights' layout */
    const pc_kernel *layout_of; /* use this kernel's weight layout; a reorder writes it */
    int32_t skip;               /* pass over this many of oneDNN's implementations */
} pc_primitive;

/* Choosing is cheap and generates no code. A kernel must be compiled before it joins a plan, and
 * must outlive that plan. */
pc_status pc_kernel_choose(const pc_primitive *primitive, pc_kernel **kernel);
pc_status pc_kernel_compile(pc_kernel *kernel);
const char *pc_kernel_name(const pc_kernel *kernel);
int64_t pc_kernel_weights_bytes(const pc_kernel *kernel);
int32_t pc_kernel_same_layout(const pc_kernel *first, const pc_kernel *second);
void pc_kernel_free(pc_kernel *kernel);

typedef struct {
    const pc_kernel *kernel;
    pc_place source;
    pc_place result;
    pc_place weights;
    pc_place bias;
    pc_place residual;
    pc_place moments;           /* a norm's means, then its variances */
    const pc_primitive *actual; /* the sizes of a kernel that has run-time ones, or null */
} pc_onednn;
pc_status pc_add_onednn(pc_plan *plan, const pc_onednn *step);

/* Asks for a repair if a layer norm's float32 mean was too coarse for any row. */
typedef struct {
    pc_place moments;
    int64_t rows;
    float epsilon;
} pc_check_moments;
pc_status pc_add_check_moments(pc_plan *plan, const pc_check_moments *step);
