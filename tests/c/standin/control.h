/* Stand-ins for the GPU drivers, and what a test can do to them.
 *
 * They model two GPUs. Device memory faults if the host touches it, each stream is a thread, and a
 * kernel that strays outside the memory that its GPU may use aborts the process.
 *
 * A process picks one with two variables, which its children inherit:
 *
 *   GPU_STANDIN       cuda-13.0 (if unset), cuda-12.8, hip-6.3, hip-7.14 or any other version; or
 *                     none, for a driver that sees no GPU
 *   LD_LIBRARY_PATH   standin/cuda or standin/hip in the build folder, and standin/cufile
 *
 * The calls below are in standin/libstandin.so, which all of them share. Link the `standin` target,
 * or open that file. The `standins` target builds everything.
 *
 * As on real GPUs, the kernel from nvcc 13 does not load under cuda-12.8. Then, and in a build
 * without nvcc, copies count as STANDIN_BATCH_COPIES and not as STANDIN_LAUNCHES.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define STANDIN_GPUS 2
#define STANDIN_MULTIPROCESSORS 20

enum standin_kind {
    STANDIN_BLOCK,          /* as from cudaMalloc */
    STANDIN_CHUNKS,         /* virtual memory management; HIP cannot share it before 7.14 */
    STANDIN_PRIVATE_CHUNKS, /* the same, with no handle type to export */
    STANDIN_POOLED,         /* as from cudaMallocAsync; it cannot be exported */
    STANDIN_MANAGED,        /* the host can touch it; it cannot be exported */
    STANDIN_CLOSED_CHUNKS,  /* mapped, but no access was granted */
    STANDIN_FABRIC_CHUNKS, /* CUDA's, with only the fabric handle type, as torch makes on a GB200 */
    STANDIN_ADJACENT_BLOCKS, /* several as from cudaMalloc, each of the chunk size */
};

enum standin_counter {
    /* These only grow. */
    STANDIN_LAUNCHES,     /* of the gather */
    STANDIN_BATCH_COPIES, /* and single copies by the driver */
    STANDIN_SEGMENTS,     /* in both of those, after merging */
    STANDIN_ADDS,
    STANDIN_CUFILE_READS,
    STANDIN_CUFILE_WRITES,
    STANDIN_ID_QUERIES,
    STANDIN_UNCACHED_ALLOCATIONS,
    STANDIN_CHUNKS_CREATED,
    STANDIN_RUINED_CAPTURES, /* HIP 7.0 to 7.2 do that when asked about an event */
    /* These count what the library holds now. */
    STANDIN_IPC_MAPPINGS,
    STANDIN_CHUNK_MAPPINGS,
    STANDIN_CHUNK_HANDLES,
    STANDIN_RESERVATIONS,
    STANDIN_PINNED_BYTES,
    STANDIN_DEVICE_BYTES,
    STANDIN_STREAMS,
    STANDIN_EVENTS,
    STANDIN_CUFILE_HANDLES,
    STANDIN_CONTEXTS,
    STANDIN_PENDING_WORK, /* copies and adds that have not ended */
    STANDIN_LAST_GRID,    /* the blocks of the latest gather */
    STANDIN_COUNTERS
};

enum standin_fault {
    STANDIN_FAIL_IMPORTS,
    STANDIN_FAIL_LAUNCHES,    /* and batched copies, as they are posted */
    STANDIN_FAIL_WORK,        /* it does nothing, and the next event of its stream fails */
    STANDIN_FAIL_ALLOCATIONS, /* pinned and device */
    STANDIN_FAIL_CUFILE,      /* opening the driver or a file, and moving bytes */
    STANDIN_HIDE_KERNELS,     /* inject it before the GPU's first use */
    STANDIN_NO_PEER_ACCESS,
    STANDIN_HAS_IMEX,         /* no fault: the library may create chunks with fabric handles */
    STANDIN_OTHER_DOMAIN,     /* no fabric handle can be imported */
    STANDIN_SHUT_DOWN,        /* as CUDA has at exit */
    STANDIN_HIDE_PINNED_BASE, /* it is given as 0, as by HIP for memory of hipHostRegister */
    STANDIN_FAULTS
};

#pragma GCC visibility push(default)

/* Loads and starts the driver, as a framework would. standin_alloc() does too. */
void standin_start(void);

/* Zeroed and page-aligned. `chunk_size` is for chunks: whole pages, or 0 for 2 MiB. Each chunk
 * holds a descriptor. */
uint64_t standin_alloc(int gpu, enum standin_kind kind, size_t size, size_t chunk_size);
void standin_free(uint64_t address);

/* Puts fresh, zeroed pages under the one chunk at `address`. Mappings keep the old ones. */
void standin_swap_chunk(uint64_t address);
/* Makes all chunks of that allocation look unmapped, as in an engine's sleep mode, or ends that. */
void standin_sleep(uint64_t address, bool is_asleep);

/* Pins host memory, as cudaHostRegister does, or unpins it if `size` is 0. */
void standin_pin(void *address, size_t size);

/* Fills device memory as cudaMemset does: unless the library has asked for synchronous memory
 * operations there, the bytes land only at standin_finish_fill(). */
void standin_fill(uint64_t address, int byte, size_t size);
void standin_finish_fill(void);

/* Where the host can reach device memory, from `address` to the end of its allocation or range of
 * chunks. Mappings count. For any other address, NULL. */
void *standin_back_door(uint64_t address);

/* Lets the host touch all device memory at its own address, now and later, or stops it. */
void standin_expose(bool is_exposed);

/* A stream of the application's. NULL names the default stream, which both GPUs share. */
void *standin_stream_open(int gpu);
void standin_stream_close(void *stream);
/* What is in a held stream, events included, stays pending. */
void standin_stream_hold(void *stream, bool is_held);
/* Captures in the global mode, which forbids most calls on threads that have not relaxed theirs. */
void standin_stream_capture(void *stream, bool is_capturing);
/* Only expert parallelism's kernels can be captured. They run only on memory that is exposed. */
void standin_stream_replay(void *stream);

/* Holds the library's copies and adds, but not one that is already running. */
void standin_hold_work(bool is_held);

/* Blocks every call into the driver, lets held work go, and returns once all work has ended. A
 * kernel's first launch, and a copy to pageable memory, do that on a real GPU. */
void standin_block_until_idle(void);

int64_t standin_count(enum standin_counter counter);
void standin_inject(enum standin_fault fault, bool is_injected);

/* Whether this thread is as a new one is: no context, GPU 0, the global mode, no error kept. */
bool standin_thread_is_clean(void);

#pragma GCC visibility pop
