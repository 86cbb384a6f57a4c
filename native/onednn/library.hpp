// oneDNN's C interface, bound at run time so that one build serves any libdnnl.so.3.
#pragma once

#include <memory>

#include <oneapi/dnnl/dnnl.h>

#include "runtime/failure.hpp"

#define PC_ONEDNN_FUNCTIONS(X)                                                                     \
    X(batch_normalization_forward_primitive_desc_create)                                           \
    X(binary_primitive_desc_create)                                                                \
    X(convolution_forward_primitive_desc_create)                                                   \
    X(deconvolution_forward_primitive_desc_create)                                                 \
    X(eltwise_forward_primitive_desc_create)                                                       \
    X(engine_create)                                                                               \
    X(get_effective_cpu_isa)                                                                       \
    X(get_primitive_cache_capacity)                                                                \
    X(inner_product_forward_primitive_desc_create)                                                 \
    X(layer_normalization_forward_primitive_desc_create)                                           \
    X(matmul_primitive_desc_create)                                                                \
    X(memory_create)                                                                               \
    X(memory_desc_create_with_strides)                                                             \
    X(memory_desc_create_with_tag)                                                                 \
    X(memory_desc_destroy)                                                                         \
    X(memory_desc_equal)                                                                           \
    X(memory_desc_get_size)                                                                        \
    X(memory_desc_query)                                                                           \
    X(memory_destroy)                                                                              \
    X(memory_set_data_handle)                                                                      \
    X(pooling_forward_primitive_desc_create)                                                       \
    X(post_ops_append_binary)                                                                      \
    X(post_ops_append_eltwise)                                                                     \
    X(post_ops_create)                                                                             \
    X(post_ops_destroy)                                                                            \
    X(prelu_forward_primitive_desc_create)                                                         \
    X(primitive_attr_create)                                                                       \
    X(primitive_attr_destroy)                                                                      \
    X(primitive_attr_set_fpmath_mode)                                                              \
    X(primitive_attr_set_post_ops)                                                                 \
    X(primitive_attr_set_scales_mask)                                                              \
    X(primitive_attr_set_scratchpad_mode)                                                          \
    X(primitive_create)                                                                            \
    X(primitive_desc_destroy)                                                                      \
    X(primitive_desc_next_impl)                                                                    \
    X(primitive_desc_query)                                                                        \
    X(primitive_desc_query_md)                                                                     \
    X(primitive_destroy)                                                                           \
    X(primitive_execute)                                                                           \
    X(reorder_primitive_desc_create)                                                               \
    X(resampling_forward_primitive_desc_create)                                                    \
    X(set_primitive_cache_capacity)                                                                \
    X(softmax_forward_primitive_desc_create)                                                       \
    X(stream_create)                                                                               \
    X(stream_destroy)                                                                              \
    X(version)

namespace primcache {

struct OneDnn {
#define PC_DECLARE(name) decltype(&dnnl_##name) name;
    PC_ONEDNN_FUNCTIONS(PC_DECLARE)
#undef PC_DECLARE
    dnnl_engine_t engine;
};

extern OneDnn dnnl;

template <typename Object, auto destroy> struct Destroyer {
    void operator()(Object *object) const { (dnnl.*destroy)(object); }
};

template <typename Object, auto destroy>
using Owned = std::unique_ptr<Object, Destroyer<Object, destroy>>;

using Layout = Owned<dnnl_memory_desc, &OneDnn::memory_desc_destroy>;

[[noreturn]] void fail(dnnl_status_t status, const char *action);

inline void check(dnnl_status_t status, const char *action) {
    if (status != dnnl_success) fail(status, action);
}

} // namespace primcache
