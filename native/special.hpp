// Finds the values for which oneDNN's answer differs from torch's.
#pragma once

#include <cstdint>

extern "C" {
#include "primcache.h"
}

namespace primcache {

bool has_special(const pc_scan &scan, const char *data);

// Whether any row is so far from zero, for its spread, that a float32 mean can't centre it.
bool has_ill_conditioned_row(const float *means, const float *variances, int64_t rows,
                             float epsilon);

// Reads and clears the invalid-operation flag of the threads that ran the last kernel. True where
// that can't be known.
bool take_invalid_flag(int threads);

} // namespace primcache
