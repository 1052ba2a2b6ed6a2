#include "net/target.h"

#include "exec/gpu/serve.h"
#include "exec/rdma/lease_map.h"
#include "net/acceptor.h"
#include "region/lease.h"
#include "transfer/counters.h"

#define SIGN_OF_LIFE_AFTER (50 * MILLISECOND)

#define MAX_TARGETS 16384

struct target {
    struct lane lane;
    struct hello hello;
    uint64_t lost_queued; /* for its welcome */

    enum {
        OWES_NOTHING,
        OWES_DATA,
        OWES_DONE_FOR_READ,
        OWES_DONE_FOR_WRITE,
        OWES_MAP,
        OWES_DONE_FOR_LEASE,
        OWES_NOTIFICATION_REFUSAL
    } owes;
    struct frame lease_answer;
    uint8_t *map;
    size_t map_size;
    bool may_lend;
    int64_t quiet_since; /* 0 unless a payload is coming in parts */

    struct inbox_entry *arriving;
    struct inbox_source source;
    uint64_t notifications_confirmed;
    size_t unconfirmed_bytes;
    bool owes_confirmation, has_refused_notifications;
    size_t padding; /* of the next confirmation */

    enum { GOAWAY_NONE, GOAWAY_DUE, GOAWAY_SENT } goaway;

    struct rkey_server *desk;
};

static const struct lane_role role;

static struct target *target_of(const struct lane *lane)
{
    return CONTAINER_OF(lane, struct target, lane);
}

/* ---- Answers ---- */

static bool send_confirmation(struct lane *lane)
{
    struct target *target = target_of(lane);
    if (!target->owes_confirmation && target->notifications_confirmed == target->source.queued)
        return false;
    target->owes_confirmation = false;
    target->notifications_confirmed = target->source.queued;
    target->unconfirmed_bytes = 0;
    lane_send(lane, (struct frame){FRAME_ACK, .value = target->source.queued},
              lane_padding(lane, target->padding));
    target->padding = 0;
    return true;
}

/* The refused notification takes its number now, so that no confirmation can cover it first. */
static void send_notification_refusal(struct target *target)
{
    target->notifications_confirmed = ++target->source.queued;
    target->unconfirmed_bytes = 0;
    target->has_refused_notifications = true;
    target->owes = OWES_NOTHING;
    lane_send(
        &target->lane,
        (struct frame){FRAME_ACK, .refusal = REFUSAL_INBOX_FULL, .value = target->source.queued},
        NULL);
}

static void send_goaway(struct target *target)
{
    target->goaway = GOAWAY_SENT;
    lane_send(&target->lane, (struct frame){.type = FRAME_GOAWAY}, NULL);
}

static void send_data(struct target *target)
{
    struct lane *lane = &target->lane;
    struct frame frame = {FRAME_DATA, .value = lane->out->access.vector.bytes};
    uint8_t *body = lane_body(lane);
    if (target->may_lend && lane_lend_payload(lane, &body))
        frame.flags = FRAME_LENT;
    lane_send(lane, frame, body);
    target->owes = OWES_DONE_FOR_READ;
}

/* The access is closed by now, and says whether it was revoked while its data moved. */
static void send_done(struct target *target)
{
    struct lane *lane = &target->lane;
    const struct access *access =
        target->owes == OWES_DONE_FOR_READ ? &lane->out->access : &lane->in->access;
    struct frame frame = {FRAME_DONE, .refusal = (uint8_t)access->refusal,
                          .value = access->refusal ? access->refused.key : 0};
    count_served(lane->agent, target->hello.name, lane->transport->name,
                 target->owes == OWES_DONE_FOR_WRITE, access->pieces.bytes, access->refusal);
    access_private(&lane->out->access, NULL, 0);
    lane_send(lane, frame, NULL);
    target->owes = OWES_NOTHING;
}

static void send_map(struct target *target)
{
    access_private(&target->lane.out->access, target->map, target->map_size);
    lane_send(&target->lane, (struct frame){FRAME_DATA, .value = target->map_size}, NULL);
    target->owes = OWES_DONE_FOR_LEASE;
}

static void send_lease_answer(struct target *target)
{
    free(target->map);
    target->map = NULL;
    access_private(&target->lane.out->access, NULL, 0);
    lane_send(&target->lane, target->lease_answer, NULL);
    target->owes = OWES_NOTHING;
}

static bool desk_has_frame(const struct target *target)
{
    return target->desk && rkey_server_has_frame(target->desk);
}

static bool has_frame(const struct lane *lane)
{
    return target_of(lane)->owes || target_of(lane)->owes_confirmation || serve_has_answer(lane) ||
           desk_has_frame(target_of(lane)) || target_of(lane)->goaway == GOAWAY_DUE;
}

static bool next_frame(struct lane *lane)
{
    struct target *target = target_of(lane);
    if (target->owes == OWES_DATA)
        send_data(target);
    else if (target->owes == OWES_MAP)
        send_map(target);
    else if (target->owes == OWES_DONE_FOR_LEASE)
        send_lease_answer(target);
    else if (target->owes == OWES_NOTIFICATION_REFUSAL)
        send_notification_refusal(target);
    else if (target->owes)
        send_done(target);
    else if (serve_has_answer(lane))
        serve_answer(lane, target->hello.name);
    else if (desk_has_frame(target))
        rkey_server_send(target->desk);
    else if (target->goaway == GOAWAY_DUE)
        send_goaway(target);
    else
        return target->owes_confirmation && send_confirmation(lane);
    return true;
}

static bool last_frame(struct lane *lane)
{
    access_private(&lane->out->access, NULL, 0);
    return send_confirmation(lane);
}

/* ---- Requests ---- */

/* While jobs are waiting for their answers, only a request that becomes one can join them. */
static bool may_receive(const struct lane *lane)
{
    const struct frame *frame = &lane->in->frame;
    if (!lane->gpu.jobs || target_of(lane)->owes == OWES_NOTIFICATION_REFUSAL)
        return !lane->out->busy && !target_of(lane)->owes;
    if (lane->in->stage == AT_HEADER || frame->type == FRAME_NOTIFY || frame->type == FRAME_PING ||
        frame->type == FRAME_GET_RKEY)
        return true;
    return frame_needs_job(frame) && lane->gpu.job_count < LANE_JOBS;
}

/* The peer's GPU will do the copying, so the answer only says that the regions are there. */
static const char *mapped_read_arrived(struct target *target, struct reader *body)
{
    struct access *access = &target->lane.out->access;
    if (!regions_decode(body, &access->pieces))
        return "it sent a malformed list of regions";
    access_open(target->lane.agent, access, ACCESS_GPU | lane_trust(&target->lane), NULL);
    access_close(target->lane.agent, access);
    access->pieces.bytes = 0; /* how much it will copy is not told */
    target->owes = OWES_DONE_FOR_READ;
    return NULL;
}

static const char *request_arrived(struct target *target, const struct frame *frame,
                                   struct reader *body)
{
    static const char malformed[] = "it sent a malformed list of blocks";
    struct lane *lane = &target->lane;
    bool is_write = frame->type == FRAME_WRITE;
    struct access *access = is_write ? &lane->in->access : &lane->out->access;
    bool is_tiled = frame->flags & FRAME_TILED;
    if (is_tiled ? frame->flags & FRAME_LENT ||
                       !tiles_decode(body, frame->value, &access->tiling, &access->pieces)
                 : !pieces_decode(body, frame->value, &access->pieces))
        return malformed;
    unsigned mode = (is_write ? ACCESS_WRITE : 0) | (is_tiled ? ACCESS_TILED : 0) |
                    (frame->flags & FRAME_BULK ? ACCESS_BULK : 0);
    bool granted = access_open(lane->agent, access, mode | lane_trust(lane), NULL);
    if (is_write)
        return frame->flags & FRAME_LENT && !lane_copy_lent(lane, body) ? malformed : NULL;
    if (granted && !is_tiled && frame->flags & FRAME_EXPOSE)
        lane_expose(lane, access);
    target->may_lend = frame->flags & FRAME_LENT;
    target->owes = granted ? OWES_DATA : OWES_DONE_FOR_READ;
    return NULL;
}

static enum refusal locate(struct target *target, uint64_t key)
{
    tl_lease *lease;
    enum refusal refusal = lease_find(target->lane.agent, key, TL_LEASE_READ, &lease);
    if (refusal)
        return refusal;
    if (lease_map_holds(lease->blocks))
        target->map = lease_map_encode(lease->blocks, &target->map_size);
    return target->map ? REFUSAL_NONE : REFUSAL_UNMAPPED;
}

static const char *question_arrived(struct target *target, const struct frame *frame,
                                    struct reader *body)
{
    bool is_use = frame->type == FRAME_USE, by_map = frame->flags & FRAME_MAPPED;
    uint64_t use = is_use ? read_u64(body) : 0;
    if (body->overrun || body->left)
        return "it sent a malformed question about a lease";
    enum refusal refusal = is_use ? lease_count_use(target->lane.agent, frame->value, use, by_map)
                                  : locate(target, frame->value);
    if (!is_use || by_map) /* so that a flood of them, which look at every run, ends a turn */
        target->lane.budget = MIN(target->lane.budget, 1);
    target->lease_answer =
        (struct frame){FRAME_DONE, .refusal = (uint8_t)refusal, .value = frame->value};
    target->owes = target->map ? OWES_MAP : OWES_DONE_FOR_LEASE;
    return NULL;
}

static const char *notification_arrived(struct target *target, uint64_t size)
{
    if (size > TL_MAX_NOTIFICATION || target->source.held_count >= NOTIFY_WINDOW ||
        target->source.held_bytes >= NOTIFY_WINDOW_BYTES || target->hello.lane)
        return "it sent a notification past the limits";
    void *message;
    target->arriving = inbox_entry_new(target->hello.name, size, &message);
    if (!target->arriving)
        return "there is no memory for its notification";
    access_private(&target->lane.in->access, message, size);
    return NULL;
}

static const char *frame_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    struct target *target = target_of(lane);
    target->goaway = GOAWAY_NONE;
    if (frame_needs_job(frame))
        return serve_arrived(lane, frame, body);
    if (frame->type == FRAME_READ && (frame->flags & FRAME_MAPPED))
        return mapped_read_arrived(target, body);
    switch (frame->type) {
    case FRAME_READ:
    case FRAME_WRITE:
        return request_arrived(target, frame, body);
    case FRAME_USE:
    case FRAME_LOCATE:
        return question_arrived(target, frame, body);
    case FRAME_NOTIFY:
        return notification_arrived(target, frame->value);
    case FRAME_PING:
        target->owes_confirmation = true;
        target->padding = MAX(target->padding, frame->body_size);
        return NULL;
    case FRAME_TALLY:
        count_served_reads(lane->agent, target->hello.name, lane->transport->name, read_u64(body),
                           frame->value);
        return NULL;
    case FRAME_GET_RKEY:
        return rkey_server_hear(&target->desk, lane, frame);
    default:
        return "it sent an unknown frame";
    }
}

/* The sender sees progress only in what it hears, and on a slow link one frame can outlast its
 * stall timeout. Repeating a confirmation is harmless. */
static void payload_arriving(struct lane *lane)
{
    struct target *target = target_of(lane);
    int64_t now = clock_now();
    if (target->quiet_since && now - target->quiet_since < SIGN_OF_LIFE_AFTER)
        return;
    target->owes_confirmation |= target->quiet_since != 0;
    target->quiet_since = now;
}

static void frame_received(struct lane *lane, const struct frame *frame)
{
    struct target *target = target_of(lane);
    target->quiet_since = 0;
    if (frame_needs_job(frame))
        serve_received(lane, frame);
    else if (frame->type == FRAME_WRITE)
        target->owes = OWES_DONE_FOR_WRITE;
    if (frame->type != FRAME_NOTIFY)
        return;
    if (!inbox_offer(lane->agent, &target->source, target->arriving))
        target->owes = OWES_NOTIFICATION_REFUSAL;
    target->arriving = NULL;
    /* Unless someone waits, confirmations are batched: each costs the sender a wake-up. */
    target->unconfirmed_bytes += frame->value;
    target->owes_confirmation |=
        frame->flags & FRAME_URGENT ||
        target->source.queued - target->notifications_confirmed >= NOTIFY_WINDOW / 4 ||
        target->unconfirmed_bytes >= NOTIFY_WINDOW_BYTES / 4;
}

static void held_notification_queued(struct inbox_source *source)
{
    struct target *target = CONTAINER_OF(source, struct target, source);
    target->owes_confirmation = true;
    task_wake(&target->lane.task);
}

/* ---- Life ---- */

static bool is_streaming(const struct lane *lane)
{
    return lane->in->frame.flags & FRAME_MORE || lane->in->access.vector.bytes ||
           lane->out->access.vector.bytes;
}

static bool is_idle(const struct lane *lane)
{
    return !target_of(lane)->owes;
}

static void welcome(struct lane *lane)
{
    struct welcome answer = {ANSWER_WELCOME, .lost_queued = target_of(lane)->lost_queued};
    memcpy(answer.server_token, lane->agent->contact.identity.server_token,
           sizeof answer.server_token);
    uint8_t bytes[WELCOME_SIZE];
    welcome_encode(bytes, &answer);
    connection_send(lane->connection, bytes, sizeof bytes);
}

static bool shed(struct lane *lane)
{
    struct target *target = target_of(lane);
    if (target->goaway)
        return false;
    target->goaway = GOAWAY_DUE;
    task_wake(&lane->task);
    return true;
}

static void close_target(struct lane *lane)
{
    struct target *target = target_of(lane);
    /* A count could not say which were refused, so the dialler then learns nothing. */
    if (!target->hello.lane && !lane->task.ended && !target->has_refused_notifications)
        acceptor_keep_receipt(lane->agent, &target->hello, target->source.queued);
    inbox_withdraw(&lane->agent->inbox, &target->source);
    rkey_server_close(target->desk);
    target->desk = NULL;
    lane_close(lane);
}

static void lost(struct lane *lane, tl_status status, const char *reason)
{
    log_write(&lane->agent->log, status == TL_ERR_PROTOCOL ? LOG_WARN : LOG_DEBUG,
              "closed a %s link from '%s': %s", lane->transport->name, target_of(lane)->hello.name,
              reason);
    close_target(lane);
}

static void destroy(struct lane *lane)
{
    lane->agent->target_count--;
    inbox_entry_free(target_of(lane)->arriving);
    free(target_of(lane)->map);
    free(target_of(lane));
}

static const struct lane_role role = {.is_idle = is_idle,
                                      .begin = welcome,
                                      .shed = shed,
                                      .next_frame = next_frame,
                                      .has_frame = has_frame,
                                      .last_frame = last_frame,
                                      .may_receive = may_receive,
                                      .frame_arrived = frame_arrived,
                                      .payload_arriving = payload_arriving,
                                      .frame_received = frame_received,
                                      .job_done = serve_job_done,
                                      .is_streaming = is_streaming,
                                      .lost = lost,
                                      .destroy = destroy};

tl_status target_prepare(struct connection *connection, unsigned lane)
{
    return connection_prepare(connection, lane, lane_pages_size(&role));
}

tl_status target_open(struct connection *connection, const struct hello *hello,
                      uint64_t lost_queued)
{
    tl_agent *agent = connection->agent;
    if (agent->target_count >= MAX_TARGETS)
        return FAIL(TL_ERR_LIMIT, "an agent accepts at most %d streams", MAX_TARGETS);
    struct target *target = calloc(1, sizeof *target);
    if (!target)
        return FAIL_NO_MEMORY("a connection");
    target->hello = *hello;
    target->lost_queued = lost_queued;
    target->lane.is_own = token_equal(hello->dialler, agent->alias);
    target->source.released = held_notification_queued;
    tl_status status = lane_open(&target->lane, &role, connection);
    if (status)
        free(target);
    else
        agent->target_count++;
    return status;
}

enum fence targets_fence(tl_agent *agent, const struct hello *hello)
{
    enum fence fence = FENCE_CLEAR;
    struct lane *lane, *next;
    DL_FOREACH_SAFE (agent->lanes, lane, next) {
        const struct hello *known = lane->role == &role ? &target_of(lane)->hello : NULL;
        if (!known || memcmp(known->dialler, hello->dialler, sizeof known->dialler) != 0)
            continue;
        if (known->attempt > hello->attempt)
            return FENCE_LATE;
        if (known->attempt == hello->attempt && known->lane != hello->lane)
            continue;
        if (lane->task.state == TASK_RUNNING || lane->gpu.jobs)
            fence = FENCE_WAIT;
        close_target(lane);
    }
    return fence;
}

void targets_close_all(tl_agent *agent)
{
    struct lane *lane, *next;
    DL_FOREACH_SAFE (agent->lanes, lane, next) {
        if (lane->role == &role)
            close_target(lane);
    }
}
