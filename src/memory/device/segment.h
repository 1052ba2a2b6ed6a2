/* What the copy kernel reads. It compiles as C, CUDA and HIP, with no other header. */
#pragma once

/* The host splits longer ranges, so that the kernel can spread segments evenly. */
#define SEGMENT_BYTES 16384u

/* Addresses are the GPU's. No two segments of a list write the same byte, unless with one value. */
struct segment {
    unsigned long long to, from;
    unsigned size;                         /* 1 to SEGMENT_BYTES */
    unsigned short to_region, from_region; /* for the host; the kernel ignores them */
};
