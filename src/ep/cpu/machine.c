/* A group in host memory, whose steps run on the caller's thread. */
#include "ep/cpu/arithmetic.h"
#include "ep/cpu/waiting.h"
#include "ep/link.h"
#include "platform/copy.h"
#include "platform/vector.h"

#define TL_DEVICE_PORT "ep/cpu/port.h"
#include "ep/steps/numerics.h"

#define LARGEST_CACHED_OUTPUT (8 * MIB)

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
#define ep_copy(group, to, from, size) ((void)(group), (void)memcpy(to, from, size))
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

/* An output that would not stay in the caches anyway is written around them. Tokens are taken to
 * come in as they go out. */
TL_DEVICE void copy_out_row(const struct ep_call *call, char *to, const char *from, size_t size)
{
    uint64_t rows = call->window ? call->rows : (uint64_t)call->tokens * call->top_k;
    if (rows * size < LARGEST_CACHED_OUTPUT) {
        memcpy(to, from, size);
        return;
    }
    struct iovec parts[2];
    tl_vector destination = vector_of(&parts[0], to, size),
              source = vector_of(&parts[1], from, size);
    destination.bulk = true;
    copy_vector(&destination, &source, size);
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

static tl_status run(tl_ep *ep, enum ep_step step, const struct ep_call *call, void *stream)
{
#define NAME(name, ...) run_##name,
    static void (*const runners[])(const struct ep_call *) = {EP_STEPS(NAME)};
    (void)ep, (void)stream;
    runners[step](call);
    return TL_OK;
}

static tl_status await_stream(tl_ep *ep, void *stream)
{
    (void)ep, (void)stream;
    return TL_OK;
}

static tl_status open_group(tl_ep *ep)
{
    return sentinel_start(&ep->sentinel, &ep->agent->progress.cores)
               ?: ep_set_state(ep, ep->config.rank, EP_ACTIVE, NULL);
}

static void close_group(tl_ep *ep)
{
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
