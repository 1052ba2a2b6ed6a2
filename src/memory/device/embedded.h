/* Files that cmake/Kernels.cmake puts into the library. */
#pragma once

/* A list ends with one that has no name. The bytes are aligned, and a zero follows them. */
struct embedded_file {
    const char *name;
    const unsigned char *bytes;
};

/* The kernels' source, then each header under the name that includes it. */
extern const struct embedded_file kernel_sources[];

/* The fat binary, named for its toolkit's version, such as "12.9". Empty without nvcc. */
extern const struct embedded_file cuda_images[];

/* The sources and the fat binary of the expert-parallel kernels. */
extern const struct embedded_file ep_kernel_sources[], ep_cuda_images[];

/* The add alone, in PTX that any driver compiles. */
extern const struct embedded_file cuda_fallbacks[];
