/* The interface through which plans are built. cffi reads these files too, in this order and
 * without their preprocessor lines. primcache/core/steps.py has a record for each step's struct,
 * with the same fields. */
#pragma once

/* clang-format off */
#include "api/plan.h"
#include "api/onednn.h"
#include "api/moves.h"
#include "api/kernels.h"
#include "api/products.h"
#include "api/windows.h"
/* clang-format on */
