/* What a run measures, whichever set of flags chose it.
 *
 * A role has devices, and each device has a pool. **Links** join initiator devices to target
 * devices. A link has a request for each thread and each place in that thread's pipeline. A request
 * moves blocks between **slices** of the link's two pools that no other request uses.
 */
#pragma once

#include "runner/shape.h"

#include <stdbool.h>

#define MAX_DEVICES 32 /* in one role */
#define MAX_THREADS 256
#define MAX_SHAPES 64

enum job { JOB_CASES, JOB_SCALING, JOB_SWEEP };
enum role { INITIATOR, TARGET };

/* These are in the order of the choices of nixlbench's flags. */
enum operation { OP_READ, OP_WRITE };
enum memory { DRAM, VRAM };
enum scheme { PAIRWISE, MANY_TO_ONE, ONE_TO_MANY, TENSOR_PARALLEL };
enum mode { PROCESS_PER_DEVICE, PROCESS_PER_ROLE };

/* A way for bytes to travel. */
struct path {
    char name[16], transport[16];
    bool is_shareable; /* the pools come from Towline's allocator */
};

#define PATH_NAMES "shm, shm-alloc, tcp, ucx, libfabric"
#define PATH_COUNT 5
extern const struct path paths[PATH_COUNT];

struct step {
    uint64_t block_size, batch_size;
};

/* A plan holds no pointers, because rank 0 sends it to the processes that it starts. */
struct plan {
    uint64_t job, mode;
    uint64_t devices[2], memory[2]; /* by role */
    uint64_t total_size;            /* of one role's pools */
    uint64_t threads, pipeline_depth;
    uint64_t streams; /* the agents' option; 0 for its default */
    bool is_local;    /* every process is on this host */
    bool uses_store;  /* in place of target processes */
    struct path path; /* without a transport, the agents choose one */
    char nics[1024];  /* --device_list */

    /* For JOB_SWEEP. */
    uint64_t backend, operation, scheme;
    struct step first_step, step_limit;
    uint64_t iterations, warmup_iterations, large_block_factor;
    uint64_t checks, recreates, prepares;

    /* For the other jobs, which move random blocks. */
    struct shape shapes[MAX_SHAPES];
    uint64_t shape_count, time_per_case;
};

/* One rank's part of a plan. Initiators have the first ranks. */
struct assignment {
    enum role role;
    size_t first_device, device_count;
    size_t first_link, link_count;
};

static inline enum role destination_of(enum operation operation)
{
    return operation == OP_READ ? INITIATOR : TARGET;
}

static inline size_t plan_link_requests(const struct plan *plan)
{
    return plan->threads * plan->pipeline_depth;
}

size_t plan_links(const struct plan *plan);
size_t plan_requests(const struct plan *plan);
size_t plan_processes(const struct plan *plan, enum role role);
size_t plan_ranks(const struct plan *plan);
struct assignment plan_assignment(const struct plan *plan, size_t rank);
size_t plan_rank_of(const struct plan *plan, enum role role, size_t device);
size_t plan_device_of(const struct plan *plan, enum role role, size_t link);

/* The last step of a sweep, which doubles the first step's sizes up to their limits. */
struct step plan_largest_step(const struct plan *plan);
