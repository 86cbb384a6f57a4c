// Convolutions in which a panel's outputs have no input in common, or in which there are too few
// outputs to fill a panel. A vector then holds adjacent channels of the input.
#pragma once

#include "kernels/products/product.hpp"

namespace primcache::PC_ISA {

// For groups of 1, 2, 4 or 8 channels with as many outputs, or for one group with a few outputs.
// Null for any other convolution.
std::unique_ptr<Multiplier> depthwise_multiplier(const pc_convolution &spec);

} // namespace primcache::PC_ISA
