/* The GPU backend: each step is a kernel. */
#include "ep/link.h"
#include "memory/device/device.h"
#include "memory/device/embedded.h"

#define LEAST_BYTES_PER_BLOCK (4 * KIB)
#define CLEARED_AT_ONCE (64 * KIB)

/* Free buffers, kept because freeing one synchronises the GPU. Under `link_lock`. */
struct spares {
    size_t count;
    char *buffers[TL_EP_MAX_RANKS];
};

struct gpu_state {
    void *const *kernels;
    unsigned multiprocessors;
    struct device_event *event;
    pthread_t proxy;
    bool has_proxy;
    atomic_bool is_stopping;
    struct spares spares[2]; /* on the GPU, and pinned */
};

static tl_status load_kernels(int gpu, void *const **kernels)
{
#define NAME(name, ...) "towline_ep_" #name,
    static const char *const names[] = {EP_STEPS(NAME)};
    static const struct device_program program = {ep_kernel_sources, ep_cuda_images};
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *loaded[TL_MAX_GPUS][EP_STEP_COUNT];
    pthread_mutex_lock(&lock);
    tl_status status = loaded[gpu][EP_STEP_COUNT - 1]
                           ? TL_OK
                           : device_load(gpu, &program, names, EP_STEP_COUNT, loaded[gpu]);
    pthread_mutex_unlock(&lock);
    *kernels = loaded[gpu];
    return status;
}

/* About the most rows that a step moves. Any grid is right, but idle blocks take time to launch. */
static uint64_t rows_in_step(enum ep_step step, const struct ep_call *call)
{
    if (step == EP_STEP_sum || step == EP_STEP_keep_tokens)
        return call->tokens;
    uint64_t ranks = call->ranks - (step == EP_STEP_send && call->keeps_own_rows);
    uint64_t rows = ranks * (call->window ?: call->params[EP_MAX_TOKENS]);
    return call->params[EP_OPERATION] == EP_COMBINE ? rows * call->top_k : rows;
}

/* Blocks that wait stay small unless they have much to do, so that other kernels find room. */
static unsigned threads_for_a_rank(enum ep_step step, const struct ep_call *call)
{
    uint64_t picks = (uint64_t)call->tokens * MAX(call->top_k, 1);
    if (step > EP_STEP_send) /* a receive step handles one rank's share */
        picks /= call->ranks;
    return (unsigned)MIN(roundup(MAX(picks, 1), EP_THREADS), EP_MOST_THREADS);
}

static tl_status run(tl_ep *ep, enum ep_step step, const struct ep_call *call, void *stream)
{
#define SERVES_RANKS(name, serves_ranks) serves_ranks,
    static const bool serves_ranks[] = {EP_STEPS(SERVES_RANKS)};
    const struct gpu_state *state = ep->gpu_state;
    if (serves_ranks[step])
        return device_launch(ep->gpu, state->kernels[step],
                             MIN(call->ranks, state->multiprocessors),
                             threads_for_a_rank(step, call), stream, call);
    uint64_t blocks =
        rows_in_step(step, call) * call->params[EP_ROW_SIZE] / LEAST_BYTES_PER_BLOCK + 1;
    blocks = MIN(blocks, EP_BLOCKS_PER_MULTIPROCESSOR * state->multiprocessors);
    return device_launch(ep->gpu, state->kernels[step], (unsigned)blocks, EP_THREADS, stream, call);
}

static tl_status await_stream(tl_ep *ep, void *stream)
{
    struct device_event *event = ep->gpu_state->event;
    return device_event_record(event, stream) ?: device_event_wait(event);
}

/* ---- Memory ---- */

static tl_status clear(int gpu, void *address, size_t size)
{
    static const char zeros[CLEARED_AT_ONCE];
    tl_status status = TL_OK;
    for (size_t done = 0; done < size && !status; done += sizeof zeros)
        status =
            device_upload(gpu, (uintptr_t)address + done, zeros, MIN(size - done, sizeof zeros));
    return status;
}

static tl_status allocate(tl_ep *ep, size_t size, bool is_for_host, void **address)
{
    uint64_t on_gpu = 0;
    tl_status status = is_for_host ? device_alloc_pinned(ep->gpu, size, address)
                                   : device_alloc(ep->gpu, size, &on_gpu);
    if (!status)
        *address = is_for_host ? memset(*address, 0, size) : (void *)(uintptr_t)on_gpu;
    return status;
}

static void free_memory(tl_ep *ep, bool is_for_host, void *address)
{
    if (is_for_host)
        device_free_pinned(ep->gpu, address);
    else
        device_free(ep->gpu, (uintptr_t)address);
}

static struct spares *spares_of(const tl_ep *ep, enum buffer_kind kind)
{
    return &ep->gpu_state->spares[kind == BUFFER_PINNED];
}

static tl_status allocate_buffer(tl_ep *ep, enum buffer_kind kind, char **buffer)
{
    if (kind == BUFFER_PINNED)
        return device_alloc_pinned(ep->gpu, link_buffer_size(ep), (void **)buffer);
    /* Small allocations share a mapping, which would let one peer reach another's buffer. */
    uint64_t address = 0;
    tl_status status =
        device_alloc_shared(ep->gpu, roundup(link_buffer_size(ep), 2 * MIB), &address);
    *buffer = status ? NULL : (char *)(uintptr_t)address;
    return status;
}

static void release_buffer(tl_ep *ep, enum buffer_kind kind, char *buffer, bool is_mapped)
{
    if (is_mapped) {
        free_memory(ep, false, buffer);
        if (ep->is_closing || allocate_buffer(ep, kind, &buffer))
            return;
    }
    struct spares *spares = spares_of(ep, kind);
    pthread_mutex_lock(&ep->link_lock);
    bool is_kept = spares->count < ep->context.ranks;
    if (is_kept)
        spares->buffers[spares->count++] = buffer;
    pthread_mutex_unlock(&ep->link_lock);
    if (!is_kept)
        free_memory(ep, kind == BUFFER_PINNED, buffer);
}

static tl_status acquire_buffer(tl_ep *ep, enum buffer_kind kind, char **buffer)
{
    struct spares *spares = spares_of(ep, kind);
    pthread_mutex_lock(&ep->link_lock);
    *buffer = spares->count ? spares->buffers[--spares->count] : NULL;
    pthread_mutex_unlock(&ep->link_lock);
    tl_status status = *buffer ? TL_OK : allocate_buffer(ep, kind, buffer);
    if (!status && kind == BUFFER_PINNED)
        memset(*buffer, 0, BUFFER_HEADER_SIZE);
    else if (!status && (status = clear(ep->gpu, *buffer, BUFFER_HEADER_SIZE)))
        release_buffer(ep, kind, *buffer, false);
    return status;
}

/* ---- Opening and closing ---- */

static tl_status activate_self(tl_ep *ep)
{
    struct device_queue *queue;
    tl_status status = device_queue_open(ep->gpu, 100, &queue);
    if (status)
        return status;
    void *stream = device_queue_stream(queue);
    status = ep_set_state(ep, ep->config.rank, EP_ACTIVE, stream) ?: await_stream(ep, stream);
    device_queue_close(queue);
    return status;
}

static void *run_proxy(void *ep)
{
    ep_run_proxy(ep, &((tl_ep *)ep)->gpu_state->is_stopping);
    return NULL;
}

static tl_status open_group(tl_ep *ep)
{
    struct gpu_state *state = calloc(1, sizeof *state);
    if (!(ep->gpu_state = state))
        return FAIL_NO_MEMORY("a group");
    state->multiprocessors = device_multiprocessors(ep->gpu);
    size_t lasting = (size_t)((char *)ep->context.expert_starts - (char *)ep->workspace);
    tl_status status;
    if ((status = load_kernels(ep->gpu, &state->kernels)) ||
        (status = device_event_open(ep->gpu, &state->event)) ||
        (status = clear(ep->gpu, ep->workspace, lasting)))
        return status;
    /* Allocates every peer's buffer now, before a KV cache takes the rest of the GPU. */
    for (struct spares *spares = spares_of(ep, BUFFER_ON_GPU);
         spares->count < ep->context.ranks - 1; spares->count++) {
        if ((status = allocate_buffer(ep, BUFFER_ON_GPU, &spares->buffers[spares->count])))
            return status;
    }
    status = activate_self(ep) ?: system_start_thread(&state->proxy, &ep->cores, run_proxy, ep);
    state->has_proxy = !status;
    return status;
}

static void close_group(tl_ep *ep)
{
    struct gpu_state *state = ep->gpu_state;
    if (!state)
        return;
    state->is_stopping = true;
    if (state->has_proxy)
        pthread_join(state->proxy, NULL);
    for (enum buffer_kind kind = BUFFER_ON_GPU; kind <= BUFFER_PINNED; kind++) {
        for (struct spares *spares = spares_of(ep, kind); spares->count;)
            free_memory(ep, kind == BUFFER_PINNED, spares->buffers[--spares->count]);
    }
    device_event_close(state->event);
    free(state);
}

const struct ep_backend ep_gpu_backend = {
    .open = open_group,
    .close = close_group,
    .allocate = allocate,
    .free = free_memory,
    .acquire_buffer = acquire_buffer,
    .release_buffer = release_buffer,
    .run = run,
    .await_stream = await_stream,
};
