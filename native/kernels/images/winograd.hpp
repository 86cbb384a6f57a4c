// A 3x3 convolution by Winograd's F(2x2, 3x3): 16 multiplications for a tile of 4 outputs, not 36.
#pragma once

#include "kernels/products/product.hpp"

namespace primcache::PC_ISA {

// For rows that are 3x3 windows at stride 1. An output depends only on the inputs in its own
// window. One whose sum was not finite is NaN, and the call then asks for a repair.
std::unique_ptr<Multiplier> winograd_multiplier(const pc_product &spec);

} // namespace primcache::PC_ISA
