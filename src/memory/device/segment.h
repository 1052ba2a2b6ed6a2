/* What the copy kernel reads. It compiles as C, CUDA and HIP, with no other header. */
#pragma once

/* The host cuts longer ranges, so that the kernel can deal segments out evenly. */
#define SEGMENT_BYTES 16384u

/* Addresses are the GPU's. No two segments of a list write the same byte, unless with one value. */
struct segment {
    unsigned long long to, from;
    unsigned size;                         /* 1 to SEGMENT_BYTES */
    unsigned short to_region, from_region; /* the core's own; the kernel ignores them */
};
