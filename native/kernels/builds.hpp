// Each kernel's file is compiled once for each instruction set, into the namespace PC_ISA.
#pragma once

#include "runtime/step.hpp"

#define PC_DECLARE_KERNELS(isa)                                                                    \
    namespace primcache::isa {                                                                     \
    std::unique_ptr<Step> make_step(const pc_convert &);                                           \
    std::unique_ptr<Step> make_step(const pc_moments &);                                           \
    std::unique_ptr<Step> make_step(const pc_pack &);                                              \
    std::unique_ptr<Step> make_step(const pc_attention &);                                         \
    std::unique_ptr<Step> make_step(const pc_group_norm &);                                        \
    std::unique_ptr<Step> make_step(const pc_rms_norm &);                                          \
    std::unique_ptr<Step> make_step(const pc_pointwise &);                                         \
    std::unique_ptr<Step> make_step(const pc_product &);                                           \
    std::unique_ptr<Step> make_step(const pc_quantize &);                                          \
    std::unique_ptr<Step> make_step(const pc_rescale &);                                           \
    std::unique_ptr<Step> make_step(const pc_rotary &);                                            \
    std::unique_ptr<Step> make_step(const pc_softmax &);                                           \
    std::unique_ptr<Step> make_step(const pc_stream &);                                            \
    std::unique_ptr<Step> make_step(const pc_winograd &);                                          \
    }

PC_DECLARE_KERNELS(portable)
PC_DECLARE_KERNELS(avx2)
PC_DECLARE_KERNELS(avx512)
