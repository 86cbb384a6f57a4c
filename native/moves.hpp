// The steps between kernels: they move data to and from a kernel's layout, pad it and mask it.
#pragma once

#include <cstdint>

extern "C" {
#include "primcache.h"
}

namespace primcache {

void copy_bytes(char *to, const char *from, int64_t bytes);

// Performs a step whose action is PC_COPY, PC_ZERO, PC_EXCLUDE, PC_MASK or PC_ADD.
void move(const pc_step &step, char *to, const char *from);

} // namespace primcache
