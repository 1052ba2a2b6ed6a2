/* Running a plan: a window of steps in flight, each through some of these stages.
 *
 *   ASKING       the source casts the step into a slot, or a relay says that its chunk has landed
 *   READING      the transfer
 *   CONFIRMING   the source says that the slot, or the relay's post, was still the same
 */
#include "weights/pull.h"

#define MAX_FLIGHTS 128
#define CASTS_PER_SOURCE (CAST_SLOTS / 4)
#define FIRST_CAST_PATIENCE (500 * MILLISECOND)
#define TICK (100 * MILLISECOND)

struct flight {
    struct step *step; /* NULL if there is none */
    const struct slice *slices;
    struct source *source;
    enum { ASKING, READING, CONFIRMING } stage;
    struct remote_call call;
    tl_transfer *read; /* the step's own on the direct path, and otherwise the flight's */
    unsigned slot;
    uint64_t serial; /* of a source's slot */
};

struct fetcher {
    tl_pull *pull;
    struct route *route;
    size_t next; /* step */
    struct flight flights[MAX_FLIGHTS];
    size_t flight_end; /* none is in use from here on */
    uint32_t used_slots;
    int64_t cast_patience;
    uint64_t relay_landed, relay_progress;
    int64_t relay_heard_at;
};

static tl_peer *self_of(const struct fetcher *fetcher)
{
    return tl_agent_self(fetcher->pull->lifetime.agent);
}

/* ---- A step's stages ---- */

static tl_status make_read(const struct fetcher *fetcher, const struct flight *flight,
                           tl_transfer **read)
{
    struct moves moves = {flight->source->memory, self_of(fetcher)};
    const struct buffer theirs = {.region = flight->source->manifest.cast_slots};
    enum path path = flight->slices->path;
    uint64_t start =
        flight->slot * (path == PATH_CAST ? CAST_SLOT_BYTES : fetcher->route->plan.slot_size);
    for (const struct slice *at = flight->slices; at < flight->slices + flight->step->count; at++) {
        struct view from = path == PATH_CAST ? slice_in_slot(at, &theirs, &start)
                                             : view_in_shard(at->held, &at->box);
        struct view to = path == PATH_STAGED ? slice_in_slot(at, &fetcher->pull->staging, &start)
                                             : view_in_shard(at->need, &at->box);
        if (at->has_gaps)
            moves_add_bytes(&moves, &to, &from, start - to.start);
        else
            moves_add(&moves, &to, &from, &at->box);
    }
    return moves_finish(&moves, read);
}

static tl_status start_reading(const struct fetcher *fetcher, struct flight *flight)
{
    tl_transfer **read = flight->slices->path == PATH_DIRECT ? &flight->step->read : &flight->read;
    tl_status status = *read ? TL_OK : make_read(fetcher, flight, read);
    flight->stage = READING;
    flight->read = *read;
    return status ?: tl_transfer_post(*read);
}

static void stop_reading(struct flight *flight)
{
    if (flight->read == flight->step->read)
        tl_transfer_cancel(flight->read);
    else
        tl_transfer_release(flight->read);
    flight->read = NULL;
}

static void list_boxes(const struct flight *flight, uint8_t **next)
{
    for (const struct slice *at = flight->slices; at < flight->slices + flight->step->count; at++) {
        write_u32(next, (uint64_t)(at->held - flight->source->manifest.shards.at));
        write_u8(next, at->need->dtype);
        for (unsigned axis = 0; axis < at->box.rank; axis++) {
            write_u64(next, at->box.offset[axis]);
            write_u64(next, at->box.shape[axis]);
        }
    }
}

static tl_status call_source(const struct fetcher *fetcher, struct flight *flight, bool confirms)
{
    const tl_pull *pull = fetcher->pull;
    uint8_t request[CALL_BYTES], *next = request;
    if (fetcher->route->is_relay) {
        write_u8(&next, MESSAGE_REACH);
        write_u64(&next, flight->step->chunk_end);
    } else if (confirms) {
        next = message_head(next, MESSAGE_RETURN, pull, pull->version);
        write_u8(&next, flight->slot);
        write_u64(&next, flight->serial);
    } else {
        next = message_head(next, MESSAGE_CAST, pull, pull->version);
        write_u64(&next, (uint64_t)fetcher->cast_patience);
        list_boxes(flight, &next);
    }
    flight->stage = confirms ? CONFIRMING : ASKING;
    return call_post(&flight->call, flight->source->peer, flight->source->key, request,
                     (size_t)(next - request));
}

/* Casts a staged step into place. What the host cannot write itself goes through `scratch`. */
static tl_status unstage(const struct fetcher *fetcher, const struct flight *flight)
{
    tl_pull *pull = fetcher->pull;
    size_t slot_size = fetcher->route->plan.slot_size;
    struct moves scatter = {self_of(fetcher), self_of(fetcher)};
    uint64_t start = flight->slot * slot_size, packed_end = 0;
    for (const struct slice *at = flight->slices; at < flight->slices + flight->step->count; at++) {
        struct view from = slice_in_slot(at, &pull->staging, &start);
        struct view to = view_in_shard(at->need, &at->box);
        if (views_suit_host(&to, &from, &at->box)) {
            view_cast(&to, &from, &at->box);
            continue;
        }
        if (scatter.status || (scatter.status = buffer_open(&pull->scratch, pull->lifetime.agent,
                                                            2 * slot_size, false)))
            break;
        struct view packed = view_in_buffer(&pull->scratch, &packed_end, to.dtype, &at->box);
        view_cast(&packed, &from, &at->box);
        moves_add(&scatter, &to, &packed, &at->box);
    }
    return moves_run(&scatter);
}

static void land(struct fetcher *fetcher, struct flight *flight)
{
    stop_reading(flight);
    call_release(&flight->call);
    if (flight->slices->path == PATH_STAGED)
        fetcher->used_slots &= ~(1u << flight->slot);
    flight->step = NULL;
}

static tl_status take_reply(struct fetcher *fetcher, struct flight *flight)
{
    struct reader reply = call_reply(&flight->call);
    bool confirms = flight->stage == CONFIRMING;
    if (!reply.left)
        return call_source(fetcher, flight, confirms);
    if (fetcher->route->is_relay) {
        uint64_t landed = read_u64(&reply);
        fetcher->relay_landed = MAX(fetcher->relay_landed, landed);
    } else if (!confirms) {
        flight->slot = read_u8(&reply);
        flight->serial = read_u64(&reply);
    } else if (!read_u8(&reply)) {
        /* The slot was taken for another pull, so this link needs longer than we had said. */
        fetcher->cast_patience += MIN(fetcher->cast_patience, 4 * SECOND);
        stop_reading(flight);
        return call_source(fetcher, flight, false);
    }
    if (!confirms)
        return start_reading(fetcher, flight);
    land(fetcher, flight);
    return TL_OK;
}

/* Takes the flight to its next stage, if its transfer has ended. */
static tl_status advance(struct fetcher *fetcher, struct flight *flight)
{
    tl_transfer *transfer = flight->stage == READING ? flight->read : flight->call.transfer;
    if (!transfer_has_ended(transfer))
        return TL_OK;
    tl_status status = tl_transfer_wait(transfer, 0);
    if (status)
        return status;
    fetcher->relay_heard_at = 0;
    if (flight->stage != READING)
        return take_reply(fetcher, flight);
    if (fetcher->route->is_relay || flight->slices->path == PATH_CAST)
        return call_source(fetcher, flight, true);
    status = flight->slices->path == PATH_STAGED ? unstage(fetcher, flight) : TL_OK;
    if (!status)
        land(fetcher, flight);
    return status;
}

/* ---- The window ---- */

/* Gives a free flight if the step has what it needs, and otherwise NULL. */
static struct flight *find_room(struct fetcher *fetcher, const struct slice *first)
{
    struct flight *room = &fetcher->flights[fetcher->flight_end];
    unsigned casts = 0;
    for (struct flight *at = room; at-- > fetcher->flights;) {
        room = at->step ? room : at;
        casts += at->step && at->slices->path == PATH_CAST &&
                 at->slices->held->source == first->held->source;
    }
    bool lacks_slot = first->path == PATH_CAST
                          ? casts >= CASTS_PER_SOURCE
                          : first->path == PATH_STAGED &&
                                fetcher->used_slots == (1u << fetcher->route->plan.slot_count) - 1;
    return lacks_slot || room == fetcher->flights + MAX_FLIGHTS ? NULL : room;
}

static tl_status launch(struct fetcher *fetcher)
{
    tl_pull *pull = fetcher->pull;
    const struct plan *plan = &fetcher->route->plan;
    tl_status status = TL_OK;
    for (; !status && fetcher->next < plan->step_count; fetcher->next++) {
        struct step *step = &plan->steps[fetcher->next];
        const struct slice *first = &plan->slices[step->first];
        struct flight *flight = step->chunk_start < pull->info.bytes_done + plan->window
                                    ? find_room(fetcher, first)
                                    : NULL;
        if (!flight)
            break;
        *flight = (struct flight){step, first, &fetcher->route->sources[first->held->source]};
        fetcher->flight_end = MAX(fetcher->flight_end, (size_t)(flight - fetcher->flights) + 1);
        if (first->path == PATH_STAGED) {
            flight->slot = (unsigned)__builtin_ctz(~fetcher->used_slots);
            fetcher->used_slots |= 1u << flight->slot;
            status = buffer_open(&pull->staging, pull->lifetime.agent,
                                 plan->slot_count * plan->slot_size, false);
        }
        bool must_ask = fetcher->route->is_relay ? fetcher->relay_landed < step->chunk_end
                                                 : first->path == PATH_CAST;
        if (!status)
            status =
                must_ask ? call_source(fetcher, flight, false) : start_reading(fetcher, flight);
    }
    return status;
}

/* Makes known how many bytes, from the start, have all landed. */
static void note_progress(struct fetcher *fetcher)
{
    tl_pull *pull = fetcher->pull;
    const struct plan *plan = &fetcher->route->plan;
    uint64_t landed =
        fetcher->next < plan->step_count ? plan->steps[fetcher->next].chunk_start : plan->bytes;
    for (size_t i = 0; i < fetcher->flight_end; i++) {
        if (fetcher->flights[i].step)
            landed = MIN(landed, fetcher->flights[i].step->chunk_start);
    }
    if (landed == pull->info.bytes_done)
        return;
    context_lock(pull->lifetime.context);
    pull->info.bytes_relayed += fetcher->route->is_relay ? landed - pull->info.bytes_done : 0;
    pull->info.bytes_done = landed;
    calls_retry(&pull->relay.held, &pull->relay.callee);
    context_unlock(pull->lifetime.context);
}

/* A live relay answers a held call every 100 ms, and moves some bytes of a read. */
static tl_status watch_relay(struct fetcher *fetcher)
{
    int64_t now = clock_now();
    if (!fetcher->relay_heard_at)
        fetcher->relay_heard_at = now;
    if (now - fetcher->relay_heard_at < TICK / 2)
        return TL_OK;
    uint64_t progress = 0;
    for (const struct flight *at = fetcher->flights; at < fetcher->flights + fetcher->flight_end;
         at++) {
        tl_transfer_info info;
        if (at->step && at->read && !tl_transfer_describe(at->read, &info, sizeof info))
            progress += info.bytes_done;
    }
    if (progress != fetcher->relay_progress)
        fetcher->relay_heard_at = now;
    fetcher->relay_progress = progress;
    return now - fetcher->relay_heard_at < RELAY_SILENCE
               ? TL_OK
               : FAIL(TL_ERR_STALLED, "'%s' has gone silent",
                      tl_peer_name(fetcher->route->sources->peer));
}

tl_status fetch_route(tl_pull *pull, struct route *route)
{
    struct fetcher fetcher = {pull, route, .cast_patience = FIRST_CAST_PATIENCE};
    const struct plan *plan = &route->plan;
    tl_status status = TL_OK;
    while (!status) {
        uint64_t seen = agent_ended_transfers(pull->lifetime.agent);
        for (size_t i = 0; i < fetcher.flight_end && !status; i++)
            status = fetcher.flights[i].step ? advance(&fetcher, &fetcher.flights[i]) : TL_OK;
        note_progress(&fetcher);
        if (status || pull->info.bytes_done == plan->bytes)
            break;
        status = launch(&fetcher)
                     ?: (pull->safetensors ? TL_OK : publishers_check(pull))
                     ?: (route->is_relay ? watch_relay(&fetcher) : TL_OK)
                     ?: pull_pause(pull, seen, route->is_relay ? TICK / 2 : TICK);
    }
    for (size_t i = 0; i < fetcher.flight_end; i++) {
        if (fetcher.flights[i].step)
            land(&fetcher, &fetcher.flights[i]);
    }
    return status;
}

tl_status fetch_copies(tl_pull *pull)
{
    const struct matches *matches = &pull->route.matches;
    tl_peer *self = tl_agent_self(pull->lifetime.agent);
    tl_status status = TL_OK;
    /* One at a time, because checking a longer list for overlap takes a sort of its rows. */
    for (size_t i = 0; i < matches->copy_count && !status; i++) {
        struct box box = shard_box(matches->copies[i].to);
        struct view to = view_in_shard(matches->copies[i].to, &box);
        struct view from = view_in_shard(matches->copies[i].from, &box);
        struct moves moves = {self, self};
        moves_add(&moves, &to, &from, &box);
        status = moves_run(&moves);
    }
    return status;
}
