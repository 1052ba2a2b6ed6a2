#include "core/lane.h"

#include "core/gpu/lender.h"
#include "platform/fd.h"
#include "platform/pages.h"
#include "platform/vector.h"

#include <sys/epoll.h>

#define TURN_BYTES MIB
#define BRIEF_TURN_BYTES (16 * KIB)
#define FRAME_COST 512 /* so that a flood of tiny frames ends a turn too */
#define WORTH_UNLOCKING (4 * KIB)
#define FILLER_SIZE (16 * KIB)
/* Getting the pages back costs a transfer up to a millisecond. */
#define TRIM_AFTER (5 * SECOND)

struct lane_space {
    struct lane_out out;
    struct lane_in in;
    max_align_t role[];
};

static size_t space_size(const struct lane_role *role)
{
    return sizeof(struct lane_space) + role->space;
}

static bool in_memory(const struct lane *lane)
{
    return lane->transport->flags & TL_TRANSPORT_IN_MEMORY;
}

/* Moves up to `vector->bytes`, and says whether any moved. A failure closes the lane. */
static bool move(struct lane *lane, tl_vector *vector, bool sending, struct access *access)
{
    size_t before = vector->bytes;
    /* An in-memory stream takes all that its other end gives it, so it needs a limit. */
    size_t withheld = in_memory(lane) ? before - MIN(before, (size_t)MAX(lane->budget, 1)) : 0;
    bool unlocks = !in_memory(lane) || before - withheld >= WORTH_UNLOCKING;
    tl_status status = TL_OK;
    if (access)
        access_enter(access);
    if (unlocks)
        agent_unlock(lane->agent);
    vector->bytes -= withheld;
    if (sending)
        lane->transport->send(lane->stream, vector);
    else
        status = lane->transport->receive(lane->stream, vector);
    vector->bytes += withheld;
    if (unlocks)
        agent_lock(lane->agent);
    if (access)
        access_leave(lane->agent, access);
    lane->budget -= (int64_t)(before - vector->bytes);
    lane->heard |= !sending && vector->bytes < before;
    if (status && !lane->task.ended)
        lane->role->lost(lane, status, tl_last_error());
    return vector->bytes < before;
}

/* The frame's size is already on the wire, so a revoked payload is finished with zeros, or read
 * into nothing. The request fails either way. */
static bool move_payload(struct lane *lane, struct access *access, bool sending)
{
    if (!access->refusal)
        return move(lane, &access->vector, sending, access);
    char filler[FILLER_SIZE];
    struct iovec part;
    size_t size = MIN(access->vector.bytes, sizeof filler);
    tl_vector vector = vector_of(&part, memset(filler, 0, size), size);
    bool moved = move(lane, &vector, sending, NULL);
    access->vector.bytes -= size - vector.bytes;
    return moved;
}

void lane_send(struct lane *lane, struct frame frame, uint8_t *body_end)
{
    size_t size = body_end ? (size_t)(body_end - lane->out->bytes) : HEADER_SIZE;
    const tl_vector *payload = &lane->out->access.vector;
    /* Bulk data starts on a cache line, so that no copy through a ring splits one. */
    size_t padding = payload->bytes && payload->bulk ? -(lane->position + size) % CACHE_LINE : 0;
    memset(lane->out->bytes + size, 0, padding);
    size += padding;
    frame.body_size = (uint32_t)(size - HEADER_SIZE);
    frame_encode(lane->out->bytes, &frame);
    lane->out->head = vector_of(&lane->out->part, lane->out->bytes, size);
    lane->position += size + payload->bytes;
    lane->out->busy = true;
}

static bool send_step(struct lane *lane)
{
    struct access *access = &lane->out->access;
    bool moved = !lane->out->busy;
    if (!lane->out->busy && !lane->role->next_frame(lane))
        return false;
    if (lane->out->head.bytes && !lane->task.ended)
        moved |= move(lane, &lane->out->head, true, NULL);
    if (!lane->out->head.bytes && access->vector.bytes && !lane->task.ended)
        moved |= move_payload(lane, access, true);
    if (lane->out->busy && !lane->out->head.bytes && !access->vector.bytes && !lane->task.ended) {
        access_close(lane->agent, access);
        lane->out->busy = false;
        lane->budget -= FRAME_COST;
        if (lane->role->frame_sent)
            lane->role->frame_sent(lane);
    }
    return moved;
}

static void expect_header(struct lane *lane)
{
    lane->in->stage = AT_HEADER;
    lane->in->head = vector_of(&lane->in->part, lane->in->bytes, HEADER_SIZE);
}

/* Moves on from a stage whose bytes are all in. Returns NULL, or what the peer did wrong. */
static const char *next_stage(struct lane *lane)
{
    struct frame *frame = &lane->in->frame;
    switch (lane->in->stage) {
    case AT_HEADER:
        if (!frame_decode(lane->in->bytes, frame))
            return "it sent a malformed header";
        lane->in->stage = AT_BODY;
        lane->in->head = vector_of(&lane->in->part, lane->in->bytes, frame->body_size);
        return NULL;
    case AT_BODY:
        lane->in->stage = AT_PAYLOAD;
        access_private(&lane->in->access, NULL, 0);
        return lane->role->frame_arrived(
            lane, frame, &(struct reader){.next = lane->in->bytes, .left = frame->body_size});
    default:
        access_close(lane->agent, &lane->in->access);
        lane->budget -= FRAME_COST;
        expect_header(lane);
        if (lane->role->frame_received)
            lane->role->frame_received(lane, frame);
        return NULL;
    }
}

static bool wants_input(const struct lane *lane)
{
    return lane->in->stage == AT_PAYLOAD || lane->role->may_receive(lane);
}

/* Takes in one frame, or as much of it as has arrived. */
static bool receive_step(struct lane *lane)
{
    if (!wants_input(lane))
        return false;
    bool moved = false;
    do {
        bool at_payload = lane->in->stage == AT_PAYLOAD;
        const tl_vector *wanted = at_payload ? &lane->in->access.vector : &lane->in->head;
        if (wanted->bytes)
            moved |= at_payload ? move_payload(lane, &lane->in->access, false)
                                : move(lane, &lane->in->head, false, NULL);
        if (moved && at_payload && wanted->bytes && !lane->task.ended &&
            lane->role->payload_arriving)
            lane->role->payload_arriving(lane);
        if (wanted->bytes || lane->task.ended)
            break;
        const char *violation = next_stage(lane);
        if (violation && !lane->task.ended)
            lane->role->lost(lane, TL_ERR_PROTOCOL, violation);
    } while (lane->in->stage != AT_HEADER && !lane->task.ended && wants_input(lane));
    return moved;
}

static bool run(struct task *task, bool brief)
{
    struct lane *lane = CONTAINER_OF(task, struct lane, task);
    if (lane->needs_wake) {
        lane->transport->wake(lane->stream, lane->events);
        lane->events = 0;
        lane->needs_wake = false;
    }
    for (int socket; lane->transport->take_passed &&
                     (socket = lane->transport->take_passed(lane->stream)) >= 0;)
        lender_open(lane->agent, socket);
    lane->budget = brief ? BRIEF_TURN_BYTES : TURN_BYTES;
    if (lane->in->stage == AT_NOTHING)
        expect_header(lane);
    bool worked = false;
    for (bool moved = true; moved && lane->budget > 0 && !task->ended; worked |= moved) {
        moved = !brief && receive_step(lane);
        moved |= !task->ended && send_step(lane);
    }
    task->woken |= lane->budget <= 0;
    task->is_patient = in_memory(lane) && lane->role->is_streaming(lane);
    bool unlocks = worked && !in_memory(lane);
    if (unlocks)
        agent_unlock(lane->agent);
    lane->transport->flush(lane->stream);
    if (unlocks)
        agent_lock(lane->agent);
    return worked;
}

static int64_t trim_time(const struct lane *lane)
{
    return lane->task.last_active + MIN(TRIM_AFTER, lane->agent->options.stall_timeout);
}

/* A lane that is at work sets the timer again when it next rests. */
static void trim(struct timer *timer)
{
    struct lane *lane = CONTAINER_OF(timer, struct lane, trim_timer);
    if (lane->task.state != TASK_RESTING)
        return;
    if (clock_now() < trim_time(lane)) {
        timer_start(&lane->agent->progress.timers, timer, trim_time(lane));
        return;
    }
    if (lane->out->busy || lane->in->stage > AT_HEADER || lane->in->head.bytes < HEADER_SIZE ||
        lane->gpu.jobs || !lane->role->is_idle(lane))
        return;
    pages_forget(lane->out, space_size(lane->role));
    lane->transport->trim(lane->stream);
}

static bool rest(struct task *task)
{
    struct lane *lane = CONTAINER_OF(task, struct lane, task);
    if (lane->events || (!lane->out->busy && lane->role->has_frame(lane)))
        return false;
    lane->needs_wake = true;
    if (!lane->trim_timer.running)
        timer_start(&lane->agent->progress.timers, &lane->trim_timer, trim_time(lane));
    return lane->transport->rest(lane->stream, wants_input(lane), lane->out->busy);
}

static void destroy(struct task *task)
{
    struct lane *lane = CONTAINER_OF(task, struct lane, task);
    timer_stop(&lane->agent->progress.timers, &lane->trim_timer);
    if (!lane_abandon_jobs(lane))
        return;
    if (!lane->out->busy && lane->role->last_frame && lane->role->last_frame(lane))
        lane->transport->send(lane->stream, &lane->out->head);
    lane->transport->flush(lane->stream);
    access_close(lane->agent, &lane->in->access);
    access_close(lane->agent, &lane->out->access);
    DL_DELETE(lane->agent->lanes, lane);
    lane->transport->close(lane->stream);
    fd_close(&lane->watch.fd);
    pages_free(lane->out, space_size(lane->role));
    lane->role->destroy(lane);
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct lane *lane = CONTAINER_OF(watch, struct lane, watch);
    lane->events |= events;
    lane->needs_wake = true;
    task_wake(&lane->task);
}

tl_status lane_open(struct lane *lane, tl_agent *agent, const struct lane_role *role,
                    struct lane_link link, bool dialled)
{
    static const struct task_ops ops = {run, rest, destroy};
    struct lane_space *space = pages_allocate(space_size(role));
    if (!space)
        return FAIL_NO_MEMORY("a connection");
    lane->out = &space->out;
    lane->in = &space->in;
    lane->role_space = space->role;
    lane->trim_timer.fire = trim;
    const tl_transport *transport = link.transport;
    /* Lane 0 shares the first engine with the first stream, and each further stream has its own. */
    bool is_apart = link.number && !(transport->flags & TL_TRANSPORT_IN_MEMORY);
    lane->agent = agent;
    lane->role = role;
    lane->transport = transport;
    lane->task = (struct task){.ops = &ops,
                               .engine = progress_engine(&agent->progress, link.number - is_apart),
                               .fed_by_events = !in_memory(lane)};
    lane->watch = (struct watch){.fd = link.socket, .ready = socket_ready};
    uint32_t events = EPOLLIN | EPOLLRDHUP | (in_memory(lane) ? 0 : EPOLLOUT);
    tl_status status = watch_start(lane->task.engine, &lane->watch, events);
    if (!status)
        status = transport->open(link.socket, dialled, &lane->stream);
    if (status) {
        watch_stop(&lane->watch);
        pages_free(space, space_size(role));
        return status;
    }
    if (link.tls)
        transport->encrypt(lane->stream, agent->options.secret.tls, link.tls);
    DL_APPEND(agent->lanes, lane);
    socket_ready(&lane->watch, EPOLLIN);
    return TL_OK;
}

void lane_close(struct lane *lane)
{
    watch_stop(&lane->watch);
    task_end(&lane->task);
}
