/* How the kernels are launched. It compiles as C, CUDA and HIP, with no other header. */
#pragma once

/* (const struct segment *list, unsigned count), on a grid of any size. */
#define GATHER_KERNEL "towline_gather"
#define GATHER_THREADS 512u
#define GATHER_MOST_SEGMENTS (1u << 30)

/* (unsigned long long *word, unsigned long long value), on one thread. */
#define ADD_KERNEL "towline_add"
