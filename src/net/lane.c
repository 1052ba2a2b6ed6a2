#include "net/lane.h"

#include "platform/pages.h"
#include "platform/vector.h"

#include <stdalign.h>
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
    alignas(CACHE_LINE) char staging[2][STAGING_BYTES]; /* untouched but for tiles */
    max_align_t role[];
};

size_t lane_pages_size(const struct lane_role *role)
{
    return sizeof(struct lane_space) + role->space;
}

/* Moves up to `vector->bytes`, and says whether any moved. A failure closes the lane. */
static bool move(struct lane *lane, tl_vector *vector, bool sending, struct access *access)
{
    size_t before = vector->bytes;
    /* A polled stream takes all that its other end gives it, so it needs a limit. */
    size_t withheld =
        lane->transport->is_polled ? before - MIN(before, (size_t)MAX(lane->budget, 1)) : 0;
    /* One byte of a user's memory can fault, and wait for a disk. */
    bool unlocks = !lane->transport->is_polled || (access && access->is_open) ||
                   before - withheld >= WORTH_UNLOCKING;
    tl_status status = TL_OK;
    if (access)
        access_enter(access);
    if (unlocks)
        context_unlock(lane->context);
    vector->bytes -= withheld;
    if (sending)
        lane->transport->send(lane->stream, vector);
    else
        status = lane->transport->receive(lane->stream, vector);
    vector->bytes += withheld;
    if (unlocks)
        context_lock(lane->context);
    if (access)
        access_leave(access);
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
    assert(!lane->out->busy);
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

void lane_send_private(struct lane *lane, struct frame frame, uint8_t *body_end, void *payload,
                       size_t size)
{
    access_private(&lane->out->access, payload, size);
    lane_send(lane, frame, body_end);
}

static bool send_step(struct lane *lane)
{
    struct access *access = &lane->out->access;
    bool moved = !lane->out->busy;
    if (!lane->out->busy && !lane->role->next_frame(lane))
        return false;
    if (access->awaits_staging && !lane->task.ended)
        access_stage(access);
    if (lane->out->head.bytes && !lane->task.ended)
        moved |= move(lane, &lane->out->head, true, NULL);
    if (!lane->out->head.bytes && access->vector.bytes && !lane->task.ended)
        moved |= move_payload(lane, access, true);
    if (lane->out->busy && !lane->out->head.bytes && !access->vector.bytes && !lane->task.ended) {
        access_close(access);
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
        access_close(&lane->in->access);
        lane->budget -= FRAME_COST;
        expect_header(lane);
        if (lane->role->frame_received)
            lane->role->frame_received(lane, frame);
        return NULL;
    }
}

static bool wants_input(const struct lane *lane)
{
    return lane->in->stage == AT_PAYLOAD || !lane->role->may_receive ||
           lane->role->may_receive(lane);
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
        if (at_payload && !wanted->bytes && !lane->task.ended)
            access_stage(&lane->in->access);
        if (wanted->bytes || lane->task.ended)
            break;
        const char *violation = next_stage(lane);
        if (violation && !lane->task.ended)
            lane->role->lost(lane, TL_ERR_PROTOCOL, violation);
    } while (lane->in->stage != AT_HEADER && !lane->task.ended && wants_input(lane));
    return moved;
}

/* Passes the socket's events on. A stream may then map what it was sent. */
static void wake_stream(struct lane *lane)
{
    uint32_t events = lane->events;
    lane->events = 0;
    lane->needs_wake = false;
    bool unlocks = lane->transport->is_polled && events;
    if (unlocks)
        context_unlock(lane->context);
    bool is_awake = lane->transport->wake(lane->stream, events);
    if (unlocks)
        context_lock(lane->context);
    if (!is_awake) {
        timer_start(&lane->context->progress.timers, &lane->retry_timer,
                    clock_now() + DESCRIPTOR_RETRY);
        lanes_shed(lane->net, true);
    }
    for (int socket; lane->transport->take_passed &&
                     (socket = lane->transport->take_passed(lane->stream)) >= 0;) {
        struct protocol *protocol = lane->net->protocols;
        while (!protocol->ops->socket_passed)
            protocol = protocol->next;
        protocol->ops->socket_passed(protocol, socket);
    }
}

static bool has_news(const struct lane *lane)
{
    return lane->events || (!lane->out->busy && lane->role->has_frame(lane));
}

static bool is_idle(const struct lane *lane)
{
    return !lane->out->busy && lane->in->stage <= AT_HEADER && !lane_has_busy_extension(lane) &&
           (lane->in->stage == AT_NOTHING || lane->in->head.bytes == HEADER_SIZE) &&
           lane->role->is_idle(lane);
}

/* True while the pages are to be left alone. */
static bool stays_trimmed(struct lane *lane)
{
    if (has_news(lane) || !is_idle(lane)) {
        lane->pages_state = PAGES_IN_USE;
    } else if (lane->pages_state == PAGES_TO_TRIM) {
        lane->pages_state = PAGES_TRIMMED;
        context_unlock(lane->context);
        pages_forget(lane->connection->pages, lane->connection->pages_size);
        lane->transport->trim(lane->stream);
        context_lock(lane->context);
    }
    return lane->pages_state == PAGES_TRIMMED;
}

/* Runs the role's first step, and sets the buffers up when they are new or have been trimmed. False
 * while they are to stay trimmed. */
static bool get_ready(struct lane *lane)
{
    if (!lane->has_begun && lane->role->begin) {
        context_unlock(lane->context);
        lane->role->begin(lane);
        context_lock(lane->context);
    }
    lane->has_begun = true;
    if (lane->pages_state && stays_trimmed(lane))
        return false;
    if (lane->in->stage == AT_NOTHING) {
        struct lane_space *space = lane->connection->pages;
        lane->out->access.staging = space->staging[0];
        lane->in->access.staging = space->staging[1];
        expect_header(lane);
    }
    return true;
}

static void choose_spin(struct lane *lane, bool worked)
{
    struct task *task = &lane->task;
    bool shares_core = lane->transport->shares_core && lane->transport->shares_core(lane->stream);
    task->loop->holds_up_peer |= shares_core && !worked;
    if (shares_core && !task->loop->callers)
        task->spin = SPIN_NOT;
    else if (lane->transport->is_polled && lane->role->is_streaming(lane))
        task->spin = SPIN_PATIENTLY;
    else
        task->spin = SPIN_BRIEFLY;
}

static bool run(struct task *task, bool brief)
{
    struct lane *lane = CONTAINER_OF(task, struct lane, task);
    if (!get_ready(lane))
        return false;
    if (lane->needs_wake && !task->ended)
        wake_stream(lane);
    lane->budget = brief ? BRIEF_TURN_BYTES : TURN_BYTES;
    bool worked = false;
    for (bool moved = true; moved && lane->budget > 0 && !task->ended; worked |= moved) {
        moved = !brief && receive_step(lane);
        lane->is_starved = !moved && !brief;
        moved |= !task->ended && send_step(lane);
    }
    task->woken |= lane->budget <= 0;
    choose_spin(lane, worked);
    bool unlocks = worked || !lane->transport->is_polled;
    if (unlocks)
        context_unlock(lane->context);
    lane->transport->flush(lane->stream);
    if (unlocks)
        context_lock(lane->context);
    return worked;
}

static int64_t trim_time(const struct lane *lane)
{
    return lane->task.last_active + MIN(TRIM_AFTER, lane->context->options.stall_timeout);
}

/* A lane that is at work sets the timer again when it next goes to sleep. */
static void trim(struct timer *timer)
{
    struct lane *lane = CONTAINER_OF(timer, struct lane, trim_timer);
    if (lane->task.state != TASK_ASLEEP)
        return;
    if (clock_now() < trim_time(lane)) {
        timer_start(&lane->context->progress.timers, timer, trim_time(lane));
        return;
    }
    if (is_idle(lane)) {
        lane->pages_state = PAGES_TO_TRIM;
        task_wake(&lane->task);
    }
}

static bool arm(struct task *task)
{
    struct lane *lane = CONTAINER_OF(task, struct lane, task);
    if (has_news(lane))
        return false;
    lane->needs_wake = true;
    if (!lane->trim_timer.running && !lane->pages_state)
        timer_start(&lane->context->progress.timers, &lane->trim_timer, trim_time(lane));
    bool is_armed = lane->transport->arm(lane->stream, wants_input(lane), lane->out->busy);
    if (!is_armed)
        lane->pages_state = PAGES_IN_USE;
    int64_t delay =
        is_armed && lane->long_round_trip ? lane->transport->refill_delay(lane->stream) : 0;
    if (delay)
        timer_start(&lane->context->progress.timers, &lane->retry_timer, clock_now() + delay);
    return is_armed;
}

static void destroy(struct task *task)
{
    struct lane *lane = CONTAINER_OF(task, struct lane, task);
    timer_stop(&lane->context->progress.timers, &lane->trim_timer);
    timer_stop(&lane->context->progress.timers, &lane->retry_timer);
    if (net_is_upgrade(lane->net, lane->transport))
        lane->net->upgrade->detach(lane->stream);
    for (struct lane_extension *extension = lane->extensions, *next; extension; extension = next) {
        next = extension->next;
        extension->ops->close(extension);
    }
    if (lane->extensions)
        return;
    if (!lane->out->busy && lane->role->last_frame && lane->role->last_frame(lane))
        lane->connection->last_frame = &lane->out->head;
    access_close(&lane->in->access);
    access_close(&lane->out->access);
    DL_DELETE(lane->net->lanes, lane);
    connection_close(lane->connection);
    lane->role->destroy(lane);
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct lane *lane = CONTAINER_OF(watch, struct lane, watch);
    lane->events |= events;
    lane->needs_wake = true;
    task_wake(&lane->task);
}

static void retry(struct timer *timer)
{
    struct lane *lane = CONTAINER_OF(timer, struct lane, retry_timer);
    socket_ready(&lane->watch, lane->long_round_trip ? EPOLLOUT : EPOLLIN);
}

tl_status lane_open(struct lane *lane, const struct lane_role *role, struct connection *connection,
                    const struct session *session)
{
    static const struct task_ops ops = {run, arm, destroy};
    struct lane_space *space = connection->pages;
    struct context *context = connection->net->context;
    lane->net = connection->net;
    lane->out = &space->out;
    lane->in = &space->in;
    lane->role_space = space->role;
    lane->trim_timer.fire = trim;
    lane->retry_timer.fire = retry;
    lane->context = context;
    lane->role = role;
    lane->connection = connection;
    lane->transport = connection->transport;
    lane->stream = connection->stream;
    if (lane->transport->long_round_trip)
        lane->long_round_trip = lane->transport->long_round_trip(lane->stream);
    lane->task = (struct task){.ops = &ops,
                               .loop = connection->loop,
                               .fed_by_events = !lane->transport->is_polled,
                               .home = connection->loop,
                               .watch = &lane->watch};
    lane->watch = (struct watch){.fd = connection->socket, .ready = socket_ready};
    uint32_t events = EPOLLIN | EPOLLRDHUP | (lane->transport->is_polled ? 0 : EPOLLOUT);
    tl_status status = watch_start(lane->task.loop, &lane->watch, events);
    if (status)
        return status;
    if ((connection->stream_has_tls = connection->tls))
        lane->transport->encrypt(lane->stream, context->options.secret.tls, connection->tls);
    if (net_is_upgrade(lane->net, lane->transport))
        lane->net->upgrade->attach(lane->net->upgrade, lane, session);
    DL_APPEND(lane->net->lanes, lane);
    socket_ready(&lane->watch, EPOLLIN);
    lanes_shed(lane->net, false);
    return TL_OK;
}

void lane_close(struct lane *lane)
{
    watch_stop(&lane->watch);
    task_end(&lane->task);
}
