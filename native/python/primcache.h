/* The interface through which plans are built. cffi reads this file too, without its preprocessor
 * lines, and primcache/core/steps.py has a record for each step's struct, with the same fields.
 *
 * A plan is a fixed list of steps over numbered slots. Data pointers come with each call, so any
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

/* Plans ------------------------------------------------------------------------------------- */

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

typedef struct {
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

/* oneDNN ------------------------------------------------------------------------------------ */

typedef struct {
    int32_t major;
    int32_t minor;
    int32_t patch;
    const char *isa;
    int64_t kept_scratch_bytes; /* the most that one thread keeps between calls */
} pc_library;

/* Must succeed once before any other call of this section. */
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
    PC_MAX_POOL,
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
    pc_tensor weights; /* oneDNN's second input: of a binary primitive and a layer norm too */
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
/* The packed matrix as blocks by inner size by a block's columns; rank 0 for another layout. */
pc_status pc_kernel_column_blocks(const pc_kernel *kernel, pc_tensor *blocks);
int32_t pc_kernel_same_layout(const pc_kernel *first, const pc_kernel *second);
void pc_kernel_free(pc_kernel *kernel);

typedef struct {
    const pc_kernel *kernel;
    pc_place source;
    pc_place result;
    pc_place weights;
    pc_place bias;
    pc_place residual;
    pc_place moments;           /* a layer norm's means, then its variances */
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

/* Moves between kernels --------------------------------------------------------------------- */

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

/* Kernels of our own ------------------------------------------------------------------------ */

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

/* Products of our own ----------------------------------------------------------------------- */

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

/* Attention and norms ----------------------------------------------------------------------- */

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
