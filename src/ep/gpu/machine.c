/* A group in a GPU's memory, whose steps are kernels. */
#include "ep/gpu/courier.h"
#include "ep/link.h"
#include "memory/device/device.h"
#include "memory/device/embedded.h"

#define LEAST_BYTES_PER_BLOCK (4 * KIB)
#define CLEARED_AT_ONCE (64 * KIB)

/* Boxes are kept, because freeing one stalls the GPU. Under `linking`. */
struct spares {
    size_t count;
    char *boxes[TL_EP_MAX_RANKS];
};

struct gpu_side {
    void *const *kernels;
    unsigned multiprocessors;
    struct device_event *event;
    struct courier courier;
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
    uint64_t rows = ranks * (call->window ?: call->terms[EP_MAX_TOKENS]);
    return call->terms[EP_OPERATION] == EP_COMBINE ? rows * call->top_k : rows;
}

/* Blocks that wait stay small unless they have much to do, so that other kernels find room. */
static unsigned threads_for_a_rank(enum ep_step step, const struct ep_call *call)
{
    uint64_t picks = (uint64_t)call->tokens * MAX(call->top_k, 1);
    if (step > EP_STEP_send) /* it hears one rank's share of them */
        picks /= call->ranks;
    return (unsigned)MIN(roundup(MAX(picks, 1), EP_THREADS), EP_MOST_THREADS);
}

static tl_status run(tl_ep *ep, enum ep_step step, const struct ep_call *call, void *stream)
{
#define SERVES_RANKS(name, serves_ranks) serves_ranks,
    static const bool serves_ranks[] = {EP_STEPS(SERVES_RANKS)};
    const struct gpu_side *side = ep->gpu_side;
    if (serves_ranks[step])
        return device_launch(ep->gpu, side->kernels[step], MIN(call->ranks, side->multiprocessors),
                             threads_for_a_rank(step, call), stream, call);
    uint64_t blocks =
        rows_in_step(step, call) * call->terms[EP_ROW_SIZE] / LEAST_BYTES_PER_BLOCK + 1;
    blocks = MIN(blocks, EP_BLOCKS_PER_MULTIPROCESSOR * side->multiprocessors);
    return device_launch(ep->gpu, side->kernels[step], (unsigned)blocks, EP_THREADS, stream, call);
}

static tl_status await_stream(tl_ep *ep, void *stream)
{
    struct device_event *event = ep->gpu_side->event;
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
    if (address && is_for_host)
        device_free_pinned(ep->gpu, address);
    else if (address)
        device_free(ep->gpu, (uintptr_t)address);
}

static struct spares *spares_of(const tl_ep *ep, enum box_kind kind)
{
    return &ep->gpu_side->spares[kind == BOX_PINNED];
}

static void give_box(tl_ep *ep, enum box_kind kind, char *box)
{
    struct spares *spares = spares_of(ep, kind);
    pthread_mutex_lock(&ep->linking);
    bool is_kept = spares->count < ep->site.ranks;
    if (is_kept)
        spares->boxes[spares->count++] = box;
    pthread_mutex_unlock(&ep->linking);
    if (!is_kept)
        free_memory(ep, kind == BOX_PINNED, box);
}

static tl_status allocate_box(tl_ep *ep, enum box_kind kind, char **box)
{
    if (kind == BOX_PINNED)
        return device_alloc_pinned(ep->gpu, box_size(ep), (void **)box);
    /* Small allocations share a mapping, which would let one peer reach another's box. */
    return allocate(ep, roundup(box_size(ep), 2 * MIB), false, (void **)box);
}

static tl_status take_box(tl_ep *ep, enum box_kind kind, char **box)
{
    struct spares *spares = spares_of(ep, kind);
    pthread_mutex_lock(&ep->linking);
    *box = spares->count ? spares->boxes[--spares->count] : NULL;
    pthread_mutex_unlock(&ep->linking);
    tl_status status = *box ? TL_OK : allocate_box(ep, kind, box);
    if (!status && kind == BOX_PINNED)
        memset(*box, 0, BOX_HEAD_SIZE);
    else if (!status && (status = clear(ep->gpu, *box, BOX_HEAD_SIZE)))
        give_box(ep, kind, *box);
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

static tl_status open_group(tl_ep *ep)
{
    struct gpu_side *side = calloc(1, sizeof *side);
    if (!(ep->gpu_side = side))
        return FAIL_NO_MEMORY("a group");
    side->multiprocessors = device_multiprocessors(ep->gpu);
    size_t lasting = (size_t)((char *)ep->site.expert_starts - (char *)ep->workspace);
    tl_status status;
    if ((status = load_kernels(ep->gpu, &side->kernels)) ||
        (status = device_event_open(ep->gpu, &side->event)) ||
        (status = clear(ep->gpu, ep->workspace, lasting)))
        return status;
    /* Now, before a cache takes the rest of the GPU. */
    for (struct spares *spares = spares_of(ep, BOX_ON_GPU); spares->count < ep->site.ranks - 1;
         spares->count++) {
        if ((status = allocate_box(ep, BOX_ON_GPU, &spares->boxes[spares->count])))
            return status;
    }
    return activate_self(ep) ?: courier_start(&side->courier, ep);
}

static void close_group(tl_ep *ep)
{
    struct gpu_side *side = ep->gpu_side;
    if (!side)
        return;
    courier_stop(&side->courier);
    for (enum box_kind kind = BOX_ON_GPU; kind <= BOX_PINNED; kind++) {
        for (struct spares *spares = spares_of(ep, kind); spares->count;)
            free_memory(ep, kind == BOX_PINNED, spares->boxes[--spares->count]);
    }
    device_event_close(side->event);
    free(side);
}

const struct machine gpu_machine = {
    .open = open_group,
    .close = close_group,
    .allocate = allocate,
    .free = free_memory,
    .take_box = take_box,
    .give_box = give_box,
    .run = run,
    .await_stream = await_stream,
};
