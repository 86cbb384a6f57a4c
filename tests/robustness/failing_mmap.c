/* Preloaded by test_allocation.py: refuses one of the mappings that oneDNN generates code into. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CODE_BYTES = 256 * 1024 };

/* Counts down; the mapping that takes it to zero is refused. */
int mappings_until_failure = 0;

void *mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
    if (bytes == CODE_BYTES && mappings_until_failure > 0 && --mappings_until_failure == 0) {
        errno = ENOMEM;
        return MAP_FAILED;
    }
    return (void *)syscall(SYS_mmap, address, bytes, (long)protection, (long)flags, (long)file,
                           offset);
}
