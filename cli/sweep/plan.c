#include "sweep/plan.h"

#include "platform/error.h"
#include "platform/pages.h"
#include "platform/util.h"

#include <inttypes.h>

#define LARGE_BLOCK MIB
#define MOST_BATCH (1 << 24)
#define USUAL_TOTAL_SIZE ((uint64_t)8 << 30)
#define MOST_TOTAL_SIZE ((uint64_t)1 << 50)

const struct flag plan_flags[SETTING_COUNT] = {
    [BACKEND] = {"backend", FLAG_CHOICE, "UCX",
                 "UCX, LIBFABRIC, POSIX, GDS, GDS_MT, OBJ, AZURE_BLOB"},
    [OP_TYPE] = {"op_type", FLAG_CHOICE, "WRITE", "READ, WRITE"},
    [INITIATOR_MEMORY] = {"initiator_seg_type", FLAG_CHOICE, "DRAM", "DRAM, VRAM"},
    [TARGET_MEMORY] = {"target_seg_type", FLAG_CHOICE, "DRAM", "DRAM, VRAM, FILE, OBJ"},
    [SCHEME] = {"scheme", FLAG_CHOICE, "pairwise", "pairwise, manytoone, onetomany, tp"},
    [MODE] = {"mode", FLAG_CHOICE, "SG", "SG, MG"},
    [INITIATOR_DEVICES] = {"num_initiator_dev", FLAG_COUNT, "1", .least = 1, MAX_DEVICES},
    [TARGET_DEVICES] = {"num_target_dev", FLAG_COUNT, "1", .least = 1, MAX_DEVICES},
    [START_BLOCK] = {"start_block_size", FLAG_BYTES, "4k"},
    [MAX_BLOCK] = {"max_block_size", FLAG_BYTES, "64m"},
    [START_BATCH] = {"start_batch_size", FLAG_COUNT, "1", .least = 1, MOST_BATCH},
    [MAX_BATCH] = {"max_batch_size", FLAG_COUNT, "1", .least = 1, MOST_BATCH},
    [ITERATIONS] = {"num_iter", FLAG_COUNT, "1000", .least = 1, INT32_MAX},
    [WARMUP_ITERATIONS] = {"warmup_iter", FLAG_COUNT, "100", .least = 0, INT32_MAX},
    [LARGE_BLOCK_FACTOR] = {"large_blk_iter_ftr", FLAG_COUNT, "16", .least = 1, INT32_MAX},
    [THREADS] = {"num_threads", FLAG_COUNT, "1", .least = 1, MAX_THREADS},
    [PIPELINE_DEPTH] = {"pipeline_depth", FLAG_COUNT, "1", .least = 1, 512},
    [TOTAL_SIZE] = {"total_buffer_size", FLAG_BYTES},
    [CHECKS] = {"check_consistency", FLAG_SWITCH},
    [RECREATES] = {"recreate_xfer", FLAG_SWITCH},
    [PREPARES] = {"prepared_xfer", FLAG_SWITCH},
    [PROGRESS_THREADS] = {"progress_threads", FLAG_COUNT, "0", .least = 0, 8},
};

static size_t devices_in(const struct plan *plan, enum role role)
{
    return plan->of[role == INITIATOR ? INITIATOR_DEVICES : TARGET_DEVICES];
}

size_t plan_links(const struct plan *plan)
{
    return MAX(plan->of[INITIATOR_DEVICES], plan->of[TARGET_DEVICES]);
}

size_t plan_processes(const struct plan *plan, enum role role)
{
    if (plan_uses_store(plan))
        return role == INITIATOR;
    return plan->of[MODE] == PROCESS_PER_ROLE ? 1 : devices_in(plan, role);
}

size_t plan_ranks(const struct plan *plan)
{
    return plan_processes(plan, INITIATOR) + plan_processes(plan, TARGET);
}

struct post plan_post(const struct plan *plan, size_t rank)
{
    size_t initiators = plan_processes(plan, INITIATOR);
    enum role role = rank < initiators ? INITIATOR : TARGET;
    size_t place = role == INITIATOR ? rank : rank - initiators;
    size_t processes = MAX(plan_processes(plan, role), 1);
    size_t devices = devices_in(plan, role) / processes, links = plan_links(plan) / processes;
    return (struct post){role, place * devices, devices, place * links, links};
}

size_t plan_rank_of(const struct plan *plan, enum role role, size_t device)
{
    size_t first = role == INITIATOR ? 0 : plan_processes(plan, INITIATOR);
    return first + device * plan_processes(plan, role) / devices_in(plan, role);
}

size_t plan_device_of(const struct plan *plan, enum role role, size_t link)
{
    return link * devices_in(plan, role) / plan_links(plan);
}

static uint64_t last_doubling(uint64_t size, uint64_t most)
{
    while (size <= most / 2)
        size *= 2;
    return size;
}

struct step plan_largest_step(const struct plan *plan)
{
    return (struct step){last_doubling(plan->of[START_BLOCK], plan->of[MAX_BLOCK]),
                         last_doubling(plan->of[START_BATCH], plan->of[MAX_BATCH])};
}

uint64_t plan_buffer_size(const struct plan *plan, enum role role)
{
    return plan->of[TOTAL_SIZE] / devices_in(plan, role);
}

/* Slices begin on pages wherever there is room, so that direct I/O needs no bounce. */
uint64_t plan_slice_start(const struct plan *plan, enum role role, size_t stream)
{
    size_t streams = plan_links(plan) * plan_link_streams(plan);
    struct step largest = plan_largest_step(plan);
    uint64_t slice = plan->of[TOTAL_SIZE] / streams;
    uint64_t whole_pages = slice - slice % page_size();
    if (whole_pages >= largest.block_size * largest.batch_size)
        slice = whole_pages;
    return stream % (streams / devices_in(plan, role)) * slice;
}

size_t plan_rounds(const struct plan *plan, struct step step, enum setting total)
{
    uint64_t divisor =
        plan->of[THREADS] * (step.block_size > LARGE_BLOCK ? plan->of[LARGE_BLOCK_FACTOR] : 1);
    /* Every stream moves its batch at least once, or there would be nothing to check. */
    return plan->of[total] ? MAX(howmany(plan->of[total], divisor), plan->of[PIPELINE_DEPTH]) : 0;
}

static tl_status check_scheme(const struct plan *plan)
{
    uint64_t initiators = plan->of[INITIATOR_DEVICES], targets = plan->of[TARGET_DEVICES];
    const char *need = NULL;
    if (plan->of[SCHEME] == PAIRWISE && initiators != targets)
        need = "pairwise needs --num_initiator_dev and --num_target_dev to be equal";
    if (plan->of[SCHEME] == MANY_TO_ONE && targets > 1)
        need = "manytoone needs --num_target_dev 1";
    if (plan->of[SCHEME] == ONE_TO_MANY && initiators > 1)
        need = "onetomany needs --num_initiator_dev 1";
    if (!need && initiators % targets && targets % initiators)
        need = "tp needs one of --num_initiator_dev and --num_target_dev to divide the other";
    return need ? FAIL(TL_ERR_INVALID, "--scheme %s", need) : TL_OK;
}

static tl_status check_target(struct plan *plan)
{
    if (plan_uses_store(plan)) {
        plan->of[TARGET_DEVICES] = plan->of[INITIATOR_DEVICES];
        return TL_OK;
    }
    if (plan->of[TARGET_MEMORY] > VRAM)
        return FAIL(TL_ERR_INVALID, "--target_seg_type FILE or OBJ needs a --backend for storage");
    return check_scheme(plan);
}

static tl_status check_range(const struct plan *plan, enum setting start, enum setting most)
{
    if (plan->of[start] <= plan->of[most])
        return TL_OK;
    return FAIL(TL_ERR_INVALID, "--%s is %" PRIu64 ", which is above --%s, %" PRIu64,
                plan_flags[start].name, plan->of[start], plan_flags[most].name, plan->of[most]);
}

static tl_status size_buffers(struct plan *plan)
{
    struct step largest = plan_largest_step(plan);
    uint64_t streams = plan_links(plan) * plan_link_streams(plan);
    if (largest.block_size > MOST_TOTAL_SIZE / streams / largest.batch_size)
        return FAIL(TL_ERR_LIMIT, "--max_block_size times --max_batch_size is beyond any memory");
    uint64_t batch = largest.block_size * largest.batch_size;
    /* Whole pages on any host, so that all ranks come to the same size. */
    if (!plan->of[TOTAL_SIZE])
        plan->of[TOTAL_SIZE] = MIN(streams * roundup(batch, 64 * KIB), USUAL_TOTAL_SIZE);
    if (plan->of[TOTAL_SIZE] >= streams * batch)
        return TL_OK;
    return FAIL(TL_ERR_INVALID,
                "--total_buffer_size must be at least %" PRIu64 ", to hold %" PRIu64 " of the "
                "largest batch; or lower --max_block_size or --max_batch_size",
                streams * batch, streams);
}

tl_status plan_create(struct plan *plan, char *const values[SETTING_COUNT])
{
    *plan = (struct plan){0};
    tl_status status = TL_OK;
    for (size_t i = 0; i < SETTING_COUNT && !status; i++)
        status = flag_to_number(&plan_flags[i], values[i], &plan->of[i]);
    if (!status)
        status = check_target(plan);
    if (!status)
        status = check_range(plan, START_BLOCK, MAX_BLOCK);
    if (!status)
        status = check_range(plan, START_BATCH, MAX_BATCH);
    return status ? status : size_buffers(plan);
}

tl_status plan_check_memory(const struct plan *plan)
{
    uint64_t memory = physical_memory();
    unsigned roles = (plan->of[INITIATOR_MEMORY] == DRAM) +
                     (plan->of[TARGET_MEMORY] == DRAM && !plan_uses_store(plan));
    if (!plan->is_local || plan->of[TOTAL_SIZE] * roles <= memory)
        return TL_OK;
    return FAIL(TL_ERR_NO_MEMORY,
                "the buffers need %" PRIu64 " bytes, and this host has %" PRIu64
                "; lower --total_buffer_size",
                plan->of[TOTAL_SIZE] * roles, memory);
}

tl_status plan_compare(const struct plan *first, const struct plan *other, size_t other_rank)
{
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        if (first->of[i] != other->of[i])
            return FAIL(TL_ERR_INVALID, "ranks 0 and %zu differ in --%s; give all the same flags",
                        other_rank, plan_flags[i].name);
    }
    return TL_OK;
}
