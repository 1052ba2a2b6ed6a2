/* A group in host memory, whose steps run on the caller's thread, helped by a pool if large. */
#include "ep/cpu/arithmetic.h"
#include "ep/cpu/waiting.h"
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
#define MOST_DEFAULT_THREADS 8u /* beyond which memory is the limit */

/* Whole rows. */
#define EP_COPY_TILE (1u << 30)
#define EP_HELD_TILE EP_COPY_TILE
#define EP_COMPUTE_TILE EP_COPY_TILE
#define EP_ROWS_IN_FLIGHT 1u
#define EP_RECORDS_IN_FLIGHT 1u
#define EP_THREADS_PER_TOKEN 1u
#define EP_NEAR_CELLS 0u
#define EP_QUANTISES_ONCE true

#define ep_set_bits(word, bits) ((void)(*(word) |= (bits)))
#define ep_count_one(count) ((void)++*(count))
#define ep_copy(group, to, from, size) ((void)(group), copy_in_row(call, to, from, size))
#define ep_copy_out(call, group, ...) copy_out_row(call, __VA_ARGS__)
#define ep_near_cells() ((tl_u64 *)0)
#define ep_hold(group, from, size) ((struct ep_held){from})
#define ep_put(call, group, to, held, size) copy_out_row(call, to, (held)->row, size)
#define ep_quantise(group, ...) arithmetic_in_use()->quantise(__VA_ARGS__)
#define ep_add_rows(group, to, rows, weights, count, offset, size) \
    arithmetic_in_use()->add_rows(to, rows, weights, count, size)

struct ep_held {
    const char *row;
};

/* Tokens are taken to come in as they go out. */
TL_DEVICE uint64_t rows_expected(const struct ep_call *call)
{
    return call->window ? call->rows : (uint64_t)call->tokens * call->top_k;
}

TL_DEVICE unsigned way_of(const struct ep_call *call)
{
    return call->window ? 0 : ((const tl_ep *)call->site.group)->tuner.way;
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

/* A transfer reads its message back at once, which the tuner does not time. */
TL_DEVICE void copy_in_row(const struct ep_call *call, char *to, const char *from, size_t size)
{
    const tl_ep *ep = call->site.group;
    copy_row(to, from, size, (way_of(call) & WAY_STREAMS_MESSAGES) && !ep->unmapped);
}

/* An output that would not stay in the caches anyway is written around them. */
TL_DEVICE void copy_out_row(const struct ep_call *call, char *to, const char *from, size_t size)
{
    bool is_large = rows_expected(call) * size >= LARGEST_CACHED_OUTPUT;
    copy_row(to, from, size, is_large && !(way_of(call) & WAY_CACHES_OUTPUT));
}

#include "ep/steps/bulk.h"
#include "ep/steps/low_latency.h"

#define RUNNER(name, ...)                                \
    static void run_##name(const struct ep_call *shared) \
    {                                                    \
        const struct ep_call call = *shared;             \
        EP_RUN_STEP(name, &call);                        \
    }
/* Each has its own copy of the argument, which the compiler knows that no store changes. */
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
    current_block = (struct grid_place){block, blocks};
    runners[launch->step](launch->call);
    current_block = (struct grid_place){0, 1};
}

/* About how many bytes the step moves; 0 for a step that only one thread may run. */
static uint64_t work_of(enum ep_step step, const struct ep_call *call)
{
    uint64_t rows = call->site.starts[call->ranks], size = call->terms[EP_ROW_SIZE];
    switch (step) {
    case EP_STEP_send:
    case EP_STEP_bulk_unpack:
        return rows * size;
    case EP_STEP_sum:
        return MAX(rows, call->tokens) * size;
    case EP_STEP_unpack:
        rows = 0;
        for (tl_u32 expert = 0; expert < call->terms[EP_EXPERTS]; expert++)
            rows += (tl_u32)call->counts[expert];
        return rows * ep_data_size(call->terms);
    default:
        return 0;
    }
}

unsigned ep_threads(const tl_ep *ep)
{
    unsigned share = ep->core_count / (1 + ep->neighbours);
    return (unsigned)ep->config.threads ?: MAX(MIN(share, MOST_DEFAULT_THREADS), 1);
}

static tl_status run(tl_ep *ep, enum ep_step step, const struct ep_call *call, void *stream)
{
    (void)stream;
    if (step == EP_STEP_open_dispatch || step == EP_STEP_open_combine)
        tuner_begin_call(&ep->tuner, step == EP_STEP_open_combine,
                         rows_expected(call) * call->terms[EP_ROW_SIZE]);
    unsigned threads = way_of(call) & WAY_ONE_THREAD ? 1 : ep_threads(ep);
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
    (void)ep, (void)stream;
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
    (void)ep, (void)is_for_host;
    return tl_memory_alloc(size, address);
}

static void free_memory(tl_ep *ep, bool is_for_host, void *address)
{
    (void)ep, (void)is_for_host;
    tl_memory_free(address);
}

/* Each box is new memory, which peers can only read, and keep for as long as they like. */
static tl_status take_box(tl_ep *ep, enum box_kind kind, char **box)
{
    (void)kind;
    tl_status status = tl_memory_alloc(box_size(ep), (void **)box);
    if (status)
        return status;
    pthread_mutex_lock(&ep->linking);
    sentinel_add(&ep->sentinel, &((struct box_head *)*box)->life);
    pthread_mutex_unlock(&ep->linking);
    return TL_OK;
}

static void give_box(tl_ep *ep, enum box_kind kind, char *box)
{
    (void)kind;
    pthread_mutex_lock(&ep->linking);
    sentinel_remove(&ep->sentinel, &((struct box_head *)box)->life);
    pthread_mutex_unlock(&ep->linking);
    tl_memory_free(box);
}

const struct machine cpu_machine = {
    .open = open_group,
    .close = close_group,
    .allocate = allocate,
    .free = free_memory,
    .take_box = take_box,
    .give_box = give_box,
    .run = run,
    .await_stream = await_stream,
};
