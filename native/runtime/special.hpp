// Finds the values for which oneDNN's answer differs from torch's.
#pragma once

#include <cstdint>

#include "runtime/failure.hpp"

namespace primcache {

bool has_special(const pc_scan &scan, const char *data);

// Reads and clears the invalid-operation flag of the threads that ran the last kernel. True where
// that can't be known.
bool take_invalid_flag(int threads);

} // namespace primcache
