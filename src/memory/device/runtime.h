/* The process's GPU runtime, as the rest of this layer sees it.
 *
 * `driver` is written only while the runtime is being chosen, and a GPU's record only while it is
 * being prepared. Both are constant afterwards, so nothing that follows takes a lock to read them.
 */
#pragma once

#include "memory/device/device.h"
#include "memory/device/driver.h"
#include "platform/error.h"

#include <pthread.h>
#include <stdatomic.h>

#define REASON_SIZE 256
/* The largest page that a GPU maps. */
#define CHUNK_ALIGNMENT ((size_t)2 << 20)

struct gpu {
    pthread_mutex_t preparing;
    atomic_bool is_ready;
    int number, device;
    int multiprocessors;
    void *context;               /* CUDA's */
    void *gather, *add;          /* the kernels; either may be missing */
    char no_gather[REASON_SIZE]; /* why `gather` is missing */
};

enum residence { IN_PAGEABLE_MEMORY, IN_PINNED_MEMORY, IN_MANAGED_MEMORY, IN_GPU_MEMORY };

/* One allocation, or one chunk of virtual memory management. */
struct allocation {
    uint64_t base;
    size_t size;
    uint32_t sharing; /* every enum device_sharing that works; or 0, and then there is a reason */
    const char *unshareable;
    bool is_swappable;
    bool is_divided; /* of a cover, as in `struct device_range` */
};

/* Copies for the copy engines, as the three arrays that CUDA's batched copy takes. */
struct copy_batch {
    uint64_t *to, *from;
    size_t *sizes;
    size_t count;
};

/* What CUDA and HIP do differently. Those that take a GPU are called with it entered. */
struct runtime {
    const char *name, *title;
    uint32_t id;
    const char *library, *companion; /* how their file names begin; a companion only hints */
    int multiprocessor_attribute;
    bool copies_across_chunks;
    unsigned pinned_flags;

    /* Whether the process has initialised this library, which it has loaded. Starts nothing. */
    bool (*is_started)(void *library);
    /* Fills in `driver`, from the library that is already loaded if there is one. */
    tl_status (*open)(void *library);

    tl_status (*enter)(struct gpu *gpu);
    void (*leave)(void);
    /* Optional: follows each call that fails. */
    void (*forget_error)(void);

    tl_status (*load_kernels)(struct gpu *gpu);
    tl_status (*load_program)(const struct device_program *program, void **module);
    /* Says how blocks are copied: on that GPU, or as far as is known if it is NULL. */
    void (*explain_copies)(const struct gpu *gpu, char *text, size_t capacity);
    tl_status (*copy_batch)(void *stream, const struct copy_batch *batch);
    /* Optional. Has the stream store a word in pinned memory; see `driver.events_ruin_captures`. */
    tl_status (*store_word)(void *stream, uint64_t *word, uint64_t value);

    /* Takes any address, on any thread. */
    enum residence (*locate)(uint64_t address, int *gpu);
    /* As device_chunk_id(). */
    uint64_t (*identify)(uint64_t address);
    /* The current GPU's address for pinned host memory, or 0. */
    uint64_t (*find_pinned)(uint64_t address);
    /* Finds how an allocation in the GPU's own memory can be shared. */
    tl_status (*classify)(const struct gpu *gpu, struct allocation *allocation);
    /* Optional. Makes the application's synchronous fills and copies of it truly synchronous. */
    void (*sync_memops)(const struct allocation *cover);
    tl_status (*alloc_shared)(const struct gpu *gpu, size_t size, uint64_t *address);
    int (*enable_peer)(const struct gpu *peer);
};

extern const struct runtime cuda_runtime, hip_runtime;

extern struct driver {
    const struct runtime *runtime;
    struct driver_calls calls;
    struct driver_names names;
    int major, minor, count;
    bool imports_by_pointer;   /* `chunk_import` takes the descriptor's address, not its value */
    bool has_batch;            /* `copy_batch` is one call, and not one for each copy */
    bool events_ruin_captures; /* asking about an event ends any thread's capture with an error */
    uint64_t process;
    struct gpu *gpus;
} driver;

/* ---- choice.c ---- */

/* Cheap once it has succeeded. A failure is not remembered: the process may yet load a runtime. */
tl_status runtime_open(void);
bool runtime_is_open(void);
/* Opens the runtime only if the process has already started it. */
bool runtime_open_if_started(void);
/* Refuses every later call, for a reason that is static. */
void runtime_retire(const char *reason);

/* ---- gpu.c ---- */

/* Makes a call, and gives its status with a message, or only its result. */
#define DRIVER(call, ...) driver_status(driver.calls.call(__VA_ARGS__), driver.names.call)
#define DRIVER_QUIETLY(call, ...) driver_result(driver.calls.call(__VA_ARGS__))

tl_status driver_status(int result, const char *call);
int driver_result(int result);

/* Between these, the thread's capture mode is relaxed. Otherwise a capture on any thread forbids it
 * to allocate, wait or even query, and is ruined by the attempt. They do not nest. */
tl_status runtime_relax(void);
void runtime_unrelax(void);

/* Prepares the GPU if need be, and evaluates `work` relaxed, with that GPU current. */
#define ON_GPU(number, work) (gpu_enter(number) ?: gpu_leave(work))
/* Makes a driver call that frees something, unless the driver has shut down. */
#define RELEASE_ON_GPU(number, ...) ON_GPU(number, (DRIVER_QUIETLY(__VA_ARGS__), TL_OK))

tl_status gpu_enter(int number);
tl_status gpu_leave(tl_status status);

/* From a module that has both kernels, or only the add. */
tl_status gpu_find_kernels(struct gpu *gpu, void *module, bool has_gather);

/* ---- memory.c ---- */

/* As device_inspect(), but gives the allocations that cover the range, joined into one. */
tl_status memory_survey(uint64_t address, uint64_t size, int *gpu, struct allocation *cover);

/* A chunk can be mapped and yet closed to its GPU. Errors: TL_ERR_DENIED. */
tl_status memory_check_access(const struct gpu *gpu, const struct allocation *chunk);

/* A reason for `unshareable`, under either runtime. */
extern const char chunks_lack_handles[];

/* ---- import.c ---- */

/* Maps a chunk into reserved addresses, for that GPU to read and write, and releases the handle. */
tl_status chunk_map(int gpu, uint64_t address, size_t size, uint64_t handle);
