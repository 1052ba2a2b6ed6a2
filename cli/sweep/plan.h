/* What a sweep measures: each block size with each batch size, as nixlbench does.
 *
 * The scheme joins initiator devices to target devices by **links**. A link has a **stream** for
 * each thread and each place in its pipeline. A stream moves one batch, again and again, between
 * slices of its two devices' buffers that no other stream uses.
 */
#pragma once

#include "flags.h"
#include "rig.h"

#define MAX_DEVICES 32 /* in one role */
#define MAX_THREADS 256

/* The flags that every process must have alike. */
enum setting {
    BACKEND,
    OP_TYPE,
    INITIATOR_MEMORY,
    TARGET_MEMORY,
    SCHEME,
    MODE,
    INITIATOR_DEVICES,
    TARGET_DEVICES,
    START_BLOCK,
    MAX_BLOCK,
    START_BATCH,
    MAX_BATCH,
    ITERATIONS,
    WARMUP_ITERATIONS,
    LARGE_BLOCK_FACTOR,
    THREADS,
    PIPELINE_DEPTH,
    TOTAL_SIZE,
    CHECKS,
    RECREATES,
    PREPARES,
    PROGRESS_THREADS,
    SETTING_COUNT
};

/* In the order of the flags' choices. */
enum backend { UCX, LIBFABRIC, POSIX, GDS, GDS_MT, OBJ, AZURE_BLOB };
enum memory { DRAM, VRAM };
enum scheme { PAIRWISE, MANY_TO_ONE, ONE_TO_MANY, TENSOR_PARALLEL };
enum mode { PROCESS_PER_DEVICE, PROCESS_PER_ROLE };

enum role { INITIATOR, TARGET };

extern const struct flag plan_flags[SETTING_COUNT];

/* Plain bytes, which cross to the other processes. */
struct plan {
    uint64_t of[SETTING_COUNT];
    uint64_t is_local;  /* every process is on this host */
    char devices[1024]; /* --device_list */
};

struct step {
    uint64_t block_size, batch_size;
};

/* One process's part. Initiators have the first ranks. */
struct post {
    enum role role;
    size_t first_device, device_count;
    size_t first_link, link_count;
};

tl_status plan_create(struct plan *plan, char *const values[SETTING_COUNT]);

/* Buffers are filled at once, so too much would end in the kernel's killing some process. */
tl_status plan_check_memory(const struct plan *plan);

/* Names the first flag that differs. */
tl_status plan_compare(const struct plan *first, const struct plan *other, size_t other_rank);

static inline bool plan_uses_store(const struct plan *plan)
{
    return plan->of[BACKEND] >= POSIX;
}

static inline size_t plan_link_streams(const struct plan *plan)
{
    return plan->of[THREADS] * plan->of[PIPELINE_DEPTH];
}

size_t plan_links(const struct plan *plan);
size_t plan_processes(const struct plan *plan, enum role role);
size_t plan_ranks(const struct plan *plan);
struct post plan_post(const struct plan *plan, size_t rank);
size_t plan_rank_of(const struct plan *plan, enum role role, size_t device);
size_t plan_device_of(const struct plan *plan, enum role role, size_t link);

uint64_t plan_buffer_size(const struct plan *plan, enum role role);
/* Streams are numbered through the links. */
uint64_t plan_slice_start(const struct plan *plan, enum role role, size_t stream);

struct step plan_largest_step(const struct plan *plan);

/* How many transfers each thread makes on each link; `total` is ITERATIONS or WARMUP_ITERATIONS. */
size_t plan_rounds(const struct plan *plan, struct step step, enum setting total);
