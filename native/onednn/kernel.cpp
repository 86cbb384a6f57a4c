#include "onednn/kernel.hpp"

#include <cstring>

#include "onednn/building.hpp"
#include "runtime/threads.hpp"

namespace primcache {
namespace {

using Attributes = Owned<dnnl_primitive_attr, &OneDnn::primitive_attr_destroy>;
using PostOps = Owned<dnnl_post_ops, &OneDnn::post_ops_destroy>;

dnnl_alg_kind_t algorithm_named(const char *name) {
#define PC_ALGORITHM(id)                                                                           \
    {                                                                                              \
        #id, dnnl_##id                                                                             \
    }
    static const struct {
        const char *name;
        dnnl_alg_kind_t kind;
    } known[] = {
        PC_ALGORITHM(binary_add),
        PC_ALGORITHM(binary_div),
        PC_ALGORITHM(binary_max),
        PC_ALGORITHM(binary_min),
        PC_ALGORITHM(binary_mul),
        PC_ALGORITHM(binary_sub),
        PC_ALGORITHM(eltwise_abs),
        PC_ALGORITHM(eltwise_clip),
        PC_ALGORITHM(eltwise_elu),
        PC_ALGORITHM(eltwise_exp),
        PC_ALGORITHM(eltwise_gelu_erf),
        PC_ALGORITHM(eltwise_gelu_tanh),
        PC_ALGORITHM(eltwise_hardswish),
        PC_ALGORITHM(eltwise_hardsigmoid),
        PC_ALGORITHM(eltwise_log),
        PC_ALGORITHM(eltwise_logistic),
        PC_ALGORITHM(eltwise_mish),
        PC_ALGORITHM(eltwise_relu),
        PC_ALGORITHM(eltwise_soft_relu),
        PC_ALGORITHM(eltwise_sqrt),
        PC_ALGORITHM(eltwise_swish),
        PC_ALGORITHM(eltwise_tanh),
        PC_ALGORITHM(softmax_accurate),
        PC_ALGORITHM(softmax_log),
        PC_ALGORITHM(pooling_max),
        PC_ALGORITHM(pooling_avg_include_padding),
        PC_ALGORITHM(pooling_avg_exclude_padding),
        PC_ALGORITHM(resampling_nearest),
        PC_ALGORITHM(resampling_linear),
    };
#undef PC_ALGORITHM
    for (const auto &algorithm : known)
        if (std::strcmp(algorithm.name, name) == 0) return algorithm.kind;
    throw Failure(PC_FAILED, std::string("expected a oneDNN algorithm, got ") + name);
}

dnnl_data_type_t data_type(pc_dtype dtype) {
    switch (dtype) {
    case PC_FLOAT32: return dnnl_f32;
    case PC_BFLOAT16: return dnnl_bf16;
    case PC_FLOAT16: return dnnl_f16;
    case PC_INT8: return dnnl_s8;
    case PC_UINT8: return dnnl_u8;
    case PC_INT32: return dnnl_s32;
    default: return dnnl_data_type_undef;
    }
}

Layout any_layout_of(const pc_tensor &tensor) {
    dnnl_memory_desc_t layout;
    check(dnnl.memory_desc_create_with_tag(&layout, tensor.rank, tensor.sizes,
                                           data_type(tensor.dtype), dnnl_format_tag_any),
          "describe the weights");
    return Layout(layout);
}

bool takes_post_ops(pc_kind kind) {
    return kind == PC_MATMUL || kind == PC_INNER_PRODUCT || kind == PC_CONVOLUTION;
}

void set_post_ops(dnnl_primitive_attr_t attributes, const pc_primitive &primitive,
                  const_dnnl_memory_desc_t residual) {
    dnnl_post_ops_t chain;
    check(dnnl.post_ops_create(&chain), "create post-ops");
    const PostOps owner(chain);
    if (primitive.scale != 1)
        check(dnnl.post_ops_append_eltwise(chain, dnnl_eltwise_linear, primitive.scale, 0),
              "fuse the scale");
    if (residual)
        check(dnnl.post_ops_append_binary(chain, dnnl_binary_add, residual), "fuse the residual");
    if (const pc_algorithm &activation = primitive.algorithm; activation.name[0])
        check(dnnl.post_ops_append_eltwise(chain, algorithm_named(activation.name),
                                           activation.alpha, activation.beta),
              "fuse the activation");
    check(dnnl.primitive_attr_set_post_ops(attributes, chain), "set post-ops");
}

Attributes attributes_of(const pc_primitive &primitive, const pc_kernel &kernel) {
    dnnl_primitive_attr_t attributes;
    check(dnnl.primitive_attr_create(&attributes), "create attributes");
    Attributes owner(attributes);
    // Only a scratchpad that comes with each call is safe on several threads.
    check(dnnl.primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user),
          "set the scratchpad mode");
    // The default follows an environment variable, which could lower the precision.
    check(dnnl.primitive_attr_set_fpmath_mode(attributes, dnnl_fpmath_mode_strict),
          "set the math mode");
    if (takes_post_ops(primitive.kind)) set_post_ops(attributes, primitive, kernel.residual.get());
    if (kernel.scale_layout)
        check(dnnl.primitive_attr_set_scales_mask(attributes, DNNL_ARG_SRC_1, 0), "set a scale");
    return owner;
}

dnnl_status_t describe(dnnl_primitive_desc_t *out, const pc_primitive &primitive,
                       const_dnnl_primitive_attr_t attributes) {
    const Layout owned[] = {
        layout_of(primitive.source), layout_of(primitive.bias), layout_of(primitive.result),
        primitive.choose_layout ? any_layout_of(primitive.weights) : layout_of(primitive.weights)};
    const const_dnnl_memory_desc_t source = owned[0].get(), bias = owned[1].get(),
                                   result = owned[2].get();
    const auto weights = primitive.layout_of ? primitive.layout_of->weights : owned[3].get();
    const pc_algorithm &algorithm = primitive.algorithm;
    const dnnl_engine_t engine = dnnl.engine;
    constexpr auto inference = dnnl_forward_inference;

    const unsigned norm_flags = (weights ? dnnl_use_scale : 0) | (bias ? dnnl_use_shift : 0) |
                                (primitive.reads_moments ? dnnl_use_global_stats : 0);

    switch (primitive.kind) {
    case PC_ELTWISE:
        return dnnl.eltwise_forward_primitive_desc_create(
            out, engine, inference, algorithm_named(algorithm.name), source, result,
            algorithm.alpha, algorithm.beta, attributes);
    case PC_BINARY:
        return dnnl.binary_primitive_desc_create(out, engine, algorithm_named(algorithm.name),
                                                 source, weights, result, attributes);
    case PC_SOFTMAX:
        return dnnl.softmax_forward_primitive_desc_create(
            out, engine, inference, algorithm_named(algorithm.name), source, result, 1, attributes);
    case PC_LAYER_NORM:
        // Only the training form gives out the moments, which pc_check_moments needs.
        return dnnl.layer_normalization_forward_primitive_desc_create(
            out, engine, dnnl_forward_training, source, result, nullptr, primitive.epsilon,
            norm_flags, attributes);
    case PC_BATCH_NORM:
        return dnnl.batch_normalization_forward_primitive_desc_create(
            out, engine, inference, source, result, primitive.epsilon, norm_flags, attributes);
    case PC_PRELU:
        return dnnl.prelu_forward_primitive_desc_create(out, engine, inference, source, weights,
                                                        result, attributes);
    case PC_RESAMPLING:
        return dnnl.resampling_forward_primitive_desc_create(out, engine, inference,
                                                             algorithm_named(algorithm.name),
                                                             nullptr, source, result, attributes);
    case PC_MATMUL:
        return dnnl.matmul_primitive_desc_create(out, engine, source, weights, bias, result,
                                                 attributes);
    case PC_INNER_PRODUCT:
        return dnnl.inner_product_forward_primitive_desc_create(out, engine, inference, source,
                                                                weights, bias, result, attributes);
    case PC_CONVOLUTION:
    case PC_DECONVOLUTION:
    case PC_POOLING: {
        dnnl_dims_t window{}, strides{}, gaps{}, before{}, after{};
        for (int dim = 0; dim < primitive.source.rank - 2; ++dim) {
            window[dim] = primitive.window[dim];
            strides[dim] = primitive.strides[dim];
            gaps[dim] = primitive.dilations[dim] - 1;
            before[dim] = primitive.pad_before[dim];
            after[dim] = primitive.pad_after[dim];
        }
        if (primitive.kind == PC_POOLING)
            return dnnl.pooling_forward_primitive_desc_create(
                out, engine, inference, algorithm_named(algorithm.name), source, result, strides,
                window, gaps, before, after, attributes);
        if (primitive.kind == PC_DECONVOLUTION)
            return dnnl.deconvolution_forward_primitive_desc_create(
                out, engine, inference, dnnl_deconvolution_direct, source, weights, bias, result,
                strides, gaps, before, after, attributes);
        return dnnl.convolution_forward_primitive_desc_create(
            out, engine, inference, dnnl_convolution_direct, source, weights, bias, result, strides,
            gaps, before, after, attributes);
    }
    case PC_REORDER:
        return dnnl.reorder_primitive_desc_create(out, source ? source : weights, engine,
                                                  result ? result : weights, engine, attributes);
    }
    return dnnl_invalid_arguments;
}

// Moves to the implementation that the primitive asks for, passing over reference kernels.
void choose_implementation(pc_kernel &kernel, int skip) {
    const dnnl_primitive_desc_t description = kernel.description.get();
    for (;;) {
        check(dnnl.primitive_desc_query(description, dnnl_query_impl_info_str, 0, &kernel.name),
              "name its kernel");
        if (kernel.kind == PC_REORDER) return;
        if (!std::strstr(kernel.name, "ref") && skip-- == 0) return;
        const std::string last = kernel.name;
        if (dnnl.primitive_desc_next_impl(description) != dnnl_success)
            throw Failure(PC_REFERENCE_ONLY, "oneDNN offers only " + last);
    }
}

void list_arguments(pc_kernel &kernel, const pc_primitive &primitive) {
    const auto query = [&](dnnl_query_t what, int index) {
        return dnnl.primitive_desc_query_md(kernel.description.get(), what, index);
    };
    const auto add = [&](int id, pc_place pc_onednn::*place, int64_t offset = 0) {
        kernel.arguments.push_back({id, query(dnnl_query_exec_arg_md, id), place, offset});
    };
    const bool is_norm = primitive.kind == PC_LAYER_NORM || primitive.kind == PC_BATCH_NORM;
    add(DNNL_ARG_SRC, &pc_onednn::source);
    add(DNNL_ARG_DST, &pc_onednn::result);
    if (primitive.weights.rank) {
        add(primitive.kind == PC_BINARY ? DNNL_ARG_SRC_1
            : is_norm                   ? DNNL_ARG_SCALE
                                        : DNNL_ARG_WEIGHTS,
            &pc_onednn::weights);
        kernel.weights = kernel.arguments.back().layout;
    }
    if (primitive.bias.rank) add(is_norm ? DNNL_ARG_SHIFT : DNNL_ARG_BIAS, &pc_onednn::bias);
    if (is_norm) {
        const int64_t count = primitive.source.sizes[primitive.kind == PC_BATCH_NORM ? 1 : 0];
        add(DNNL_ARG_MEAN, &pc_onednn::moments);
        add(DNNL_ARG_VARIANCE, &pc_onednn::moments, count * sizeof(float));
    }
    if (kernel.residual) {
        const int position = primitive.scale != 1 ? 1 : 0;
        kernel.arguments.push_back({DNNL_ARG_ATTR_MULTIPLE_POST_OP(position) | DNNL_ARG_SRC_1,
                                    kernel.residual.get(), &pc_onednn::residual, 0});
    }
    kernel.scratchpad = query(dnnl_query_scratchpad_md, 0);
    kernel.scratchpad_bytes = dnnl.memory_desc_get_size(kernel.scratchpad);
}

std::unique_ptr<pc_kernel> choose(const pc_primitive &primitive) {
    const ThreadCount threads(primitive.threads);
    auto kernel = std::make_unique<pc_kernel>();
    kernel->kind = primitive.kind;
    kernel->threads = primitive.threads;
    kernel->scale = primitive.scale;
    kernel->residual = layout_of(primitive.residual);
    if (primitive.kind == PC_BINARY && primitive.scale != 1)
        kernel->scale_layout = layout_of({PC_FLOAT32, 1, {1}, {1}});

    dnnl_primitive_desc_t description;
    const dnnl_status_t status =
        describe(&description, primitive, attributes_of(primitive, *kernel).get());
    // The caller has checked the primitive by torch's rules, so what oneDNN calls invalid is only
    // beyond oneDNN.
    check(status == dnnl_invalid_arguments ? dnnl_unimplemented : status, "find a kernel");
    kernel->description.reset(description);
    choose_implementation(*kernel, primitive.skip);
    list_arguments(*kernel, primitive);
    return kernel;
}

void compile(pc_kernel &kernel) {
    const ThreadCount threads(kernel.threads);
    dnnl_primitive_t created;
    try {
        check(dnnl.primitive_create(&created, kernel.description.get()), "build a kernel");
    } catch (...) {
        // oneDNN's cache keeps what it threw, and in 3.2.0 any failure, and would repeat it.
        const int capacity = pc_onednn_capacity();
        dnnl.set_primitive_cache_capacity(0);
        dnnl.set_primitive_cache_capacity(capacity);
        throw;
    }
    kernel.primitive.reset(created);
}

} // namespace

Layout layout_of(const pc_tensor &tensor) {
    if (tensor.rank == 0) return nullptr;
    dnnl_dims_t sizes{}, strides{};
    for (int dim = 0; dim < tensor.rank; ++dim) {
        sizes[dim] = tensor.sizes[dim] < 0 ? DNNL_RUNTIME_DIM_VAL : tensor.sizes[dim];
        strides[dim] = tensor.strides[dim] < 0 ? DNNL_RUNTIME_DIM_VAL : tensor.strides[dim];
    }
    dnnl_memory_desc_t layout;
    check(dnnl.memory_desc_create_with_strides(&layout, tensor.rank, sizes, data_type(tensor.dtype),
                                               strides),
          "describe a tensor");
    return Layout(layout);
}

} // namespace primcache

using namespace primcache;

pc_status pc_kernel_choose(const pc_primitive *primitive, pc_kernel **chosen) {
    return entry_point([&] {
        if (!dnnl.memory_desc_equal) throw Failure(PC_FAILED, "expected a loaded oneDNN, got none");
        // Newer oneDNNs try out some code when they choose.
        with_working_assembler([&] { *chosen = choose(*primitive).release(); });
        return PC_OK;
    });
}

pc_status pc_kernel_compile(pc_kernel *kernel) {
    return entry_point([&] {
        with_working_assembler([&] { compile(*kernel); });
        return PC_OK;
    });
}

const char *pc_kernel_name(const pc_kernel *kernel) { return kernel->name; }

int64_t pc_kernel_weights_bytes(const pc_kernel *kernel) {
    return dnnl.memory_desc_get_size(kernel->weights);
}

int32_t pc_kernel_same_layout(const pc_kernel *first, const pc_kernel *second) {
    return dnnl.memory_desc_equal(first->weights, second->weights);
}

void pc_kernel_free(pc_kernel *kernel) {
    const CallInProgress call;
    delete kernel;
}
