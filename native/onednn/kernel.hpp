// One oneDNN primitive, and the arguments that it expects.
#pragma once

#include <vector>

#include "onednn/library.hpp"
#include "onednn/wrappers.hpp"

namespace primcache {

// Where a step finds one of the primitive's arguments.
struct Argument {
    int id;
    const_dnnl_memory_desc_t layout;
    pc_place pc_onednn::*place;
    int64_t offset;
};

// Null for an absent tensor.
Layout layout_of(const pc_tensor &tensor);

} // namespace primcache

struct pc_kernel {
    primcache::Owned<dnnl_primitive_desc, &primcache::OneDnn::primitive_desc_destroy> description;
    primcache::Owned<dnnl_primitive, &primcache::OneDnn::primitive_destroy> primitive;
    std::vector<primcache::Argument> arguments;
    primcache::Layout residual;
    primcache::Layout scale_layout; // set if the primitive takes `scale` as an argument
    const_dnnl_memory_desc_t weights = nullptr;
    const_dnnl_memory_desc_t scratchpad = nullptr;
    int64_t scratchpad_bytes = 0;
    const char *name = "";
    pc_kind kind = PC_ELTWISE;
    float scale = 1;
    int threads = 1;
    mutable primcache::IdleWrappers wrappers;
};
