/* Runs a kernel on the host, with a real thread for each of its threads. Barriers block, and
 * atomics are C11's, so ThreadSanitizer judges a kernel's ordering as it does any program's. A warp
 * does not run in step, and a barrier that some thread never reaches hangs.
 *
 * Linking the `gpu_emulation` target makes the headers in towline/device/ compile for this.
 */
#pragma once

struct grid {
    unsigned blocks, threads;
    unsigned warp_size; /* 32 or 64 */
    unsigned resident;  /* how many blocks run at a time; 0 for all */
};

/* Returns when the kernel has ended. Several threads may each run one. */
void emulate(struct grid grid, void (*kernel)(void *), void *argument);
