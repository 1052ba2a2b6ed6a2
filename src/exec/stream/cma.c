/* One-sided READs, for busy cores. There the owner's thread may wait a whole time slice for a core,
 * so the initiator copies what the owner has exposed by itself. */
#include "exec/stream/stream.h"
#include "platform/mappings.h"

#define CMA_BYTES (256 * KIB) /* in one call, which a cancel waits for */
#define TALLY_DELAY (100 * MILLISECOND)
#define EXPOSE_RETRY SECOND
/* A look at a region takes some 15 us, and a model may be read from 100,000. */
#define LOOKS_PER_SECOND 1024

/* One-sided reads that the owner has yet to be told of, for its metrics. */
struct tally {
    struct lane_extension extension;
    struct timer timer;
    uint64_t reads, bytes;
};

static bool is_due(const struct lane_extension *extension)
{
    const struct tally *tally = (const struct tally *)extension;
    return tally->reads && !tally->timer.running;
}

static void send_tally(struct lane_extension *extension)
{
    struct tally *tally = (struct tally *)extension;
    uint8_t *body = lane_body(extension->lane);
    write_u64(&body, tally->reads);
    lane_send_private(extension->lane, (struct frame){FRAME_TALLY, .value = tally->bytes}, body,
                      NULL, 0);
    tally->reads = tally->bytes = 0;
}

static void close_tally(struct lane_extension *extension)
{
    timer_stop(&extension->lane->context->progress.timers, &((struct tally *)extension)->timer);
    lane_drop_extension(extension);
}

static void wake_lane(struct timer *timer)
{
    task_wake(&CONTAINER_OF(timer, struct tally, timer)->extension.lane->task);
}

/* Without memory, the owner's metrics miss the read. */
static void count_read(struct lane *lane, uint64_t bytes)
{
    static const struct lane_extension_ops ops = {is_due, send_tally, .close = close_tally};
    struct tally *tally =
        lane_extension(lane, &ops) ?: lane_add_extension(lane, &ops, sizeof *tally);
    if (!tally)
        return;
    tally->timer.fire = wake_lane;
    if (!tally->reads++)
        timer_start(&lane->context->progress.timers, &tally->timer, clock_now() + TALLY_DELAY);
    tally->bytes += bytes;
}

static bool may_look(struct registry *registry, int64_t now)
{
    int64_t due = MAX(registry->looks_paid_until, now - SECOND) + SECOND / LOOKS_PER_SECOND;
    if (due <= now)
        registry->looks_paid_until = due;
    return due <= now;
}

/* Reading a page one-sidedly would wait for its fault, which may take a hung disk or a thread of
 * the owner's; and would give the owner a copy of it, if it is shared with a forked process. */
static void expose_if_safe(struct lane *lane, uint64_t key)
{
    const struct region_table *regions = &lane->net->registry->regions;
    struct region *region = region_by_key(regions, key);
    int64_t now = clock_now();
    if (!region || region->is_file_backed || now < region->expose_retry_at ||
        !may_look(lane->net->registry, now))
        return;
    region->expose_retry_at = now + EXPOSE_RETRY;
    uint64_t address = region->address, size = region->size;
    context_unlock(lane->context);
    bool is_safe = mappings_look_resident_and_private(address, size);
    context_lock(lane->context);
    if (!is_safe || lane->task.ended || !(region = region_by_key(regions, key)))
        return;
    region->was_exposed = true;
    if (lane->transport->expose(lane->stream, key, address, size))
        region->expose_retry_at = 0;
}

void cma_expose(struct lane *lane, const struct access *access)
{
    if (!lane->transport->expose || lane->context->options.cma == TRISTATE_OFF || access->lease ||
        lane->is_own)
        return;
    const struct piece *first = access->pieces.at;
    for (const struct piece *piece = first; piece < first + access->pieces.count; piece++) {
        if ((piece == first || piece->key != piece[-1].key) &&
            !lane->transport->is_exposed(lane->stream, piece->key, piece->address, piece->size))
            expose_if_safe(lane, piece->key);
    }
}

bool cma_suits(const struct initiator *initiator, const tl_transfer *transfer)
{
    const struct context *context = initiator->lane.context;
    enum tristate cma = context->options.cma;
    return (cma == TRISTATE_ON ||
            (cma == TRISTATE_AUTO && progress_is_contended(&context->progress))) &&
           initiator->lane.transport->read && !initiator->session->is_own &&
           transfer->kind == TRANSFER_READ && transfer->bytes_unsent &&
           !transfer->local->table.has_gpu && !transfer->remote->table.has_gpu &&
           !EXECUTOR_STATE(transfer, struct stream_state)->avoids_one_copy &&
           !transfer->rebinds_pieces && !layout_is_leased(transfer->remote) &&
           !layout_is_tiled(transfer->local) && !layout_is_tiled(transfer->remote);
}

bool cma_is_worth_asking(const struct initiator *initiator)
{
    const struct context *context = initiator->lane.context;
    return context->options.cma == TRISTATE_ON ||
           context->progress.contention.duration > CONTENDED_LEAST;
}

/* One look covers all the pieces of a region that come in a row. */
static bool are_exposed(const struct lane *lane, const struct pieces *pieces)
{
    for (const struct piece *first = pieces->at, *last = first + pieces->count; first < last;) {
        uint64_t key = first->key, start = UINT64_MAX, end = 0;
        for (; first < last && first->key == key; first++) {
            start = MIN(start, first->address);
            end = MAX(end, first->address + first->size);
        }
        if (!lane->transport->is_exposed(lane->stream, key, start, end - start))
            return false;
    }
    return true;
}

static bool copy(const struct lane *lane, const tl_vector *into, const struct pieces *source)
{
    struct iovec parts[MAX_PIECES];
    for (size_t i = 0; i < source->count; i++)
        parts[i] = (struct iovec){(void *)(uintptr_t)source->at[i].address, source->at[i].size};
    return lane->transport->read(lane->stream, into,
                                 &(tl_vector){parts, source->count, source->bytes}) &&
           are_exposed(lane, source);
}

bool cma_read(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane *lane = &initiator->lane;
    struct access *access = &lane->out->access;
    struct pieces source;
    struct byte_range at = transfer_seek(transfer);
    uint64_t bytes =
        layout_reach(transfer->local, at.local, MIN(transfer->bytes_at_cursors, CMA_BYTES));
    bytes = layout_reach(transfer->remote, at.remote, bytes);
    layout_walk(transfer->remote, &at.remote, bytes, &source);
    if (!are_exposed(lane, &source))
        return false;
    transfer->remote_cursor = at.remote;
    transfer->info.transport = lane->transport->name;
    transfer_issued(transfer, bytes, bytes == transfer->bytes_unsent);
    lane->budget -= (int64_t)bytes;
    if (transfer_open_next(transfer, access, ACCESS_WRITE, transfer->local, &transfer->local_cursor,
                           bytes)) {
        transfer_hold(transfer);
        access_enter(access);
        context_unlock(lane->context);
        bool is_read = copy(lane, &access->vector, &source);
        context_lock(lane->context);
        access_leave(access);
        access_close(access);
        /* No window has this request, so it is ended here even if its lane has been given up. */
        bool is_active = transfer_unhold(transfer);
        if (is_active && is_read && !access->refusal) {
            count_read(lane, bytes);
            transfer_advance(transfer, bytes);
        } else if (is_active) {
            /* The owner's answer to an ordinary READ says what is wrong, if anything is. */
            EXECUTOR_STATE(transfer, struct stream_state)->avoids_one_copy = true;
            transfer_retry(transfer);
        }
    }
    access_private(access, NULL, 0);
    return true;
}
