/* Anonymous files that two processes can map without trusting each other. */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

/* A zeroed file that can never change size, mapped for writing. Unless `others_write`, no later
 * mapping of it can write. Errors: TL_ERR_UNSUPPORTED if the kernel or a sandbox forbids it. */
tl_status memfd_create_mapped(const char *name, size_t size, bool others_write, int *fd,
                              void **mapping);

/* As memfd_create_mapped(), for a file that both processes write. A forked child inherits neither
 * the mapping nor the descriptor, which is for fd_close(). */
tl_status memfd_create_ring(const char *name, size_t size, int *fd, void **mapping);

/* Maps part of a file that a peer sent, unless touching it could raise SIGBUS. `offset` is a
 * multiple of the page size. A forked child does not inherit the mapping. NULL on failure. */
void *memfd_map_untrusted(int fd, uint64_t offset, uint64_t size, bool writable);
