// The part of DLPack's ABI, version 1, through which a tensor's metadata is read.
#pragma once

#include <cstdint>

namespace primcache::dlpack {

constexpr int32_t cpu = 1;
constexpr char capsule_name[] = "dlpack_exchange_api";

struct Dtype {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
};

struct Tensor {
    void *data;
    int32_t device_type;
    int32_t device_index;
    int32_t rank;
    Dtype dtype;
    int64_t *sizes;
    int64_t *strides;
    uint64_t byte_offset;
};

struct Exchange {
    uint32_t major_version;
    uint32_t minor_version;
    const Exchange *older;
    void *unused_functions[3];
    // Borrows the tensor's own sizes and strides. Returns 0, or sets a Python exception.
    int (*view)(void *object, Tensor *tensor);
};

} // namespace primcache::dlpack
