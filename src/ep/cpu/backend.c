/* The CPU backend: steps run on the caller's thread, and large ones on a thread pool too. */
#include "ep/cpu/arithmetic.h"
#include "ep/link.h"
#include "platform/copy.h"
#include "platform/vector.h"

#define TL_DEVICE_PORT "ep/cpu/port.h"
#include "ep/steps/numerics.h"

#include <towline/device/group.h>

/* A block takes a run of rows here, because neighbours' scales and sources share cache lines. */
#undef TL_FOR_EACH_STRIDED
#define TL_FOR_EACH_STRIDED TL_FOR_EACH_CONTIGUOUS

#define LARGEST_CACHED_OUTPUT (8 * MIB)
#define MOST_DEFAULT_THREADS 8u /* memory bandwidth limits more */

/* A tile is a whole row. */
#define EP_COPY_TILE (1u << 30)
#define EP_HELD_TILE EP_COPY_TILE
#define EP_COMPUTE_TILE EP_COPY_TILE
#define EP_ROWS_IN_FLIGHT 1u
#define EP_RECORDS_IN_FLIGHT 1u
#define EP_THREADS_PER_TOKEN 1u
#define EP_SHARED_CELLS 0u
#define EP_QUANTISES_ONCE true

#define ep_set_bits(word, bits) ((void)(*(word) |= (bits)))
#define ep_count_one(count) ((void)++*(count))
#define ep_copy(group, to, from, size) ((void)(group), copy_in_row(call, to, from, size))
#define ep_copy_out(call, group, ...) copy_out_row(call, __VA_ARGS__)
#define ep_shared_cells() ((tl_u64 *)0)
#define ep_hold(group, from, size) ((struct ep_held){from})
#define ep_put(call, group, to, held, size) copy_out_row(call, to, (held)->row, size)
#define ep_quantise(group, ...) arithmetic_in_use()->quantise(__VA_ARGS__)
#define ep_add_rows(group, to, rows, weights, count, offset, size) \
    arithmetic_in_use()->add_rows(to, rows, weights, count, size)

struct ep_held {
    const char *row;
};

/* Assumes that a rank receives about as many rows as it sends. */
TL_DEVICE uint64_t rows_expected(const struct ep_call *call)
{
    return call->window ? call->rows : (uint64_t)call->tokens * call->top_k;
}

TL_DEVICE unsigned strategy_of(const struct ep_call *call)
{
    return call->window ? 0 : ((const tl_ep *)call->context.group)->tuner.strategy;
}

TL_DEVICE void copy_row(char *to, const char *from, size_t size, bool streams)
{
    if (!streams) {
        memcpy(to, from, size);
        return;
    }
    struct iovec parts[2];
    tl_vector destination = vector_of(&parts[0], to, size),
              source = vector_of(&parts[1], from, size);
    destination.bulk = true;
    copy_vector(&destination, &source, size);
}

/* Never bypasses the caches for an unmapped peer: its transfer reads the message at once. */
TL_DEVICE void copy_in_row(const struct ep_call *call, char *to, const char *from, size_t size)
{
    const tl_ep *ep = call->context.group;
    copy_row(to, from, size, (strategy_of(call) & STRATEGY_STREAMS_MESSAGES) && !ep->unmapped);
}

/* Uses non-temporal stores for an output that is too large to stay in the caches. */
TL_DEVICE void copy_out_row(const struct ep_call *call, char *to, const char *from, size_t size)
{
    bool is_large = rows_expected(call) * size >= LARGEST_CACHED_OUTPUT;
    copy_row(to, from, size, is_large && !(strategy_of(call) & STRATEGY_CACHES_OUTPUT));
}

#include "ep/steps/bulk.h"
#include "ep/steps/low_latency.h"

#define RUNNER(name, ...)                                \
    static void run_##name(const struct ep_call *shared) \
    {                                                    \
        const struct ep_call call = *shared;             \
        EP_RUN_STEP(name, &call);                        \
    }
/* Each runner copies the call, so that the compiler knows that no store aliases it. */
EP_STEPS(RUNNER)

#define NAME(name, ...) run_##name,
static void (*const runners[])(const struct ep_call *) = {EP_STEPS(NAME)};

struct launch {
    enum ep_step step;
    const struct ep_call *call;
};

static void run_block(const void *argument, unsigned block, unsigned blocks)
{
    const struct launch *launch = argument;
    current_block = (struct grid_position){block, blocks};
    runners[launch->step](launch->call);
    current_block = (struct grid_position){0, 1};
}

/* About how many bytes the step moves; 0 for a step that only one thread may run. */
static uint64_t work_of(enum ep_step step, const struct ep_call *call)
{
    uint64_t rows = call->context.starts[call->ranks], size = call->params[EP_ROW_SIZE];
    switch (step) {
    case EP_STEP_send:
    case EP_STEP_bulk_unpack:
        return rows * size;
    case EP_STEP_sum:
        return MAX(rows, call->tokens) * size;
    case EP_STEP_unpack:
        rows = 0;
        for (tl_u32 expert = 0; expert < call->params[EP_EXPERTS]; expert++)
            rows += (tl_u32)call->counts[expert];
        return rows * ep_data_size(call->params);
    default:
        return 0;
    }
}

unsigned ep_threads(const tl_ep *ep)
{
    unsigned share = ep->core_count / (1 + ep->core_sharers);
    return (unsigned)ep->config.threads ?: MAX(MIN(share, MOST_DEFAULT_THREADS), 1);
}

static tl_status run(tl_ep *ep, enum ep_step step, const struct ep_call *call, void *stream)
{
    if (step == EP_STEP_open_dispatch || step == EP_STEP_open_combine)
        tuner_begin_call(&ep->tuner, step == EP_STEP_open_combine,
                         rows_expected(call) * call->params[EP_ROW_SIZE]);
    unsigned threads = strategy_of(call) & STRATEGY_ONE_THREAD ? 1 : ep_threads(ep);
    bool is_timed = ep->tuner.is_timed && !call->window;
    uint64_t work = threads > 1 || is_timed ? work_of(step, call) : 0;
    int64_t start = is_timed && work ? clock_now() : 0;
    pool_run(&ep->pool, &(struct pool_job){run_block, &(struct launch){step, call}, work}, threads);
    if (start)
        tuner_add(&ep->tuner, work, clock_now() - start);
    return TL_OK;
}

static tl_status await_stream(tl_ep *ep, void *stream)
{
    return TL_OK;
}

static tl_status open_group(tl_ep *ep)
{
    pool_init(&ep->pool, &ep->cores);
    return sentinel_start(&ep->sentinel, &ep->cores)
               ?: ep_set_state(ep, ep->config.rank, EP_ACTIVE, NULL);
}

static void close_group(tl_ep *ep)
{
    pool_destroy(&ep->pool);
    sentinel_stop(&ep->sentinel);
}

/* Pages come as they are touched, so only the sizes that calls really have cost memory. */
static tl_status allocate(tl_ep *ep, size_t size, bool is_for_host, void **address)
{
    return tl_memory_alloc(size, address);
}

static void free_memory(tl_ep *ep, bool is_for_host, void *address)
{
    tl_memory_free(address);
}

/* Buffers are never reused, because a peer may keep its read-only mapping indefinitely. */
static tl_status acquire_buffer(tl_ep *ep, enum buffer_kind kind, char **buffer)
{
    tl_status status = tl_memory_alloc(link_buffer_size(ep), (void **)buffer);
    if (status)
        return status;
    pthread_mutex_lock(&ep->link_lock);
    sentinel_add(&ep->sentinel, &((struct buffer_header *)*buffer)->liveness);
    pthread_mutex_unlock(&ep->link_lock);
    return TL_OK;
}

static void release_buffer(tl_ep *ep, enum buffer_kind kind, char *buffer, bool is_mapped)
{
    pthread_mutex_lock(&ep->link_lock);
    sentinel_remove(&ep->sentinel, &((struct buffer_header *)buffer)->liveness);
    pthread_mutex_unlock(&ep->link_lock);
    tl_memory_free(buffer);
}

const struct ep_backend ep_cpu_backend = {
    .open = open_group,
    .close = close_group,
    .allocate = allocate,
    .free = free_memory,
    .acquire_buffer = acquire_buffer,
    .release_buffer = release_buffer,
    .run = run,
    .await_stream = await_stream,
};
