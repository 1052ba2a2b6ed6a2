#include "net/target.h"

#include "net/acceptor.h"
#include "region/lease.h"
#include "transfer/counters.h"

#define SIGN_OF_LIFE_AFTER (50 * MILLISECOND)

#define MAX_TARGETS 16384

struct target {
    struct lane lane;
    struct hello hello;
    uint64_t lost_queued; /* for its welcome */

    void (*answer)(struct lane *lane); /* NULL unless one is owed */
    enum refusal use_refusal;
    int64_t quiet_since; /* 0 unless a payload is coming in parts */

    struct inbox_entry *arriving;
    struct inbox_source source;
    uint64_t notifications_confirmed;
    size_t unconfirmed_bytes;
    bool owes_ack, has_refused_notifications;
    size_t padding; /* of the next ACK */

    enum { GOAWAY_NONE, GOAWAY_DUE, GOAWAY_SENT } goaway;
};

static const struct lane_role role;

static struct target *target_of(const struct lane *lane)
{
    return CONTAINER_OF(lane, struct target, lane);
}

/* ---- Answers ---- */

static bool send_ack(struct lane *lane)
{
    struct target *target = target_of(lane);
    if (!target->owes_ack && target->notifications_confirmed == target->source.queued)
        return false;
    target->owes_ack = false;
    target->notifications_confirmed = target->source.queued;
    target->unconfirmed_bytes = 0;
    lane_send_private(lane, (struct frame){FRAME_ACK, .value = target->source.queued},
                      lane_padding(lane, target->padding), NULL, 0);
    target->padding = 0;
    return true;
}

/* The refused notification takes its number now, so that no ACK can cover it first. */
static void send_notification_refusal(struct lane *lane)
{
    struct target *target = target_of(lane);
    target->notifications_confirmed = ++target->source.queued;
    target->unconfirmed_bytes = 0;
    target->has_refused_notifications = true;
    struct frame frame = {FRAME_ACK, .refusal = REFUSAL_INBOX_FULL, .value = target->source.queued};
    lane_send_private(lane, frame, NULL, NULL, 0);
}

void target_owe(struct lane *lane, void (*answer)(struct lane *lane))
{
    assert(lane->role == &role && !target_of(lane)->answer);
    target_of(lane)->answer = answer;
}

void target_count(struct lane *lane, bool is_write, uint64_t requests, uint64_t bytes,
                  bool were_refused)
{
    count_served(lane->net->dispatcher, target_of(lane)->hello.name, lane->transport->name,
                 is_write, requests, bytes, were_refused);
}

static void send_done(struct lane *lane, const struct access *access, bool is_write)
{
    struct frame frame = {FRAME_DONE, .refusal = (uint8_t)access->refusal,
                          .value = access->refusal ? access->refused.key : 0};
    target_count(lane, is_write, 1, access->pieces.bytes, access->refusal);
    lane_send_private(lane, frame, NULL, NULL, 0);
}

void target_finish_read(struct lane *lane)
{
    send_done(lane, &lane->out->access, false);
}

void target_finish_write(struct lane *lane)
{
    send_done(lane, &lane->in->access, true);
}

static void finish_use(struct lane *lane)
{
    struct frame frame = {FRAME_DONE, .refusal = (uint8_t)target_of(lane)->use_refusal,
                          .value = lane->in->frame.value};
    lane_send_private(lane, frame, NULL, NULL, 0);
}

static bool has_frame(const struct lane *lane)
{
    const struct target *target = target_of(lane);
    return target->answer || target->owes_ack || target->goaway == GOAWAY_DUE ||
           (lane->extensions && lane_ready_extension(lane));
}

static bool next_frame(struct lane *lane)
{
    struct target *target = target_of(lane);
    void (*answer)(struct lane *) = target->answer;
    struct lane_extension *extension;
    if (answer) {
        target->answer = NULL;
        answer(lane);
    } else if (lane->extensions && (extension = lane_ready_extension(lane))) {
        extension->ops->send_frame(extension);
    } else if (target->goaway == GOAWAY_DUE) {
        target->goaway = GOAWAY_SENT;
        lane_send_private(lane, (struct frame){.type = FRAME_GOAWAY}, NULL, NULL, 0);
    } else {
        return target->owes_ack && send_ack(lane);
    }
    return true;
}

/* ---- Requests ---- */

/* Answers go in order. So while an extension owes some, only frames that need no answer, or that
 * the same extension will answer, can be read. */
static bool may_receive(const struct lane *lane)
{
    if (target_of(lane)->answer)
        return false;
    if (!lane->extensions || !lane_has_busy_extension(lane))
        return !lane->out->busy;
    unsigned type = lane->in->frame.type;
    const struct frame_handler *handler = lane_handler(lane, type, false);
    return lane->in->stage == AT_HEADER || type == FRAME_NOTIFY || type == FRAME_PING ||
           (handler && (handler->is_unordered || (handler->has_room && handler->has_room(lane))));
}

static const char *use_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    uint64_t use = read_u64(body);
    bool by_map = frame->flags & FRAME_MAPPED;
    if (body->overrun || body->left)
        return "it sent a malformed question about a lease";
    target_of(lane)->use_refusal = lease_count_use(lane->net->registry, frame->value, use, by_map);
    if (by_map) /* that looks at every run, so a flood of such frames must end the turn */
        lane->budget = MIN(lane->budget, 1);
    target_owe(lane, finish_use);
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
    const struct frame_handler *handler = lane_handler(lane, frame->type, false);
    target->goaway = GOAWAY_NONE;
    switch (frame->type) {
    case FRAME_USE:
        return use_arrived(lane, frame, body);
    case FRAME_NOTIFY:
        return notification_arrived(target, frame->value);
    case FRAME_PING:
        target->owes_ack = true;
        target->padding = MAX(target->padding, frame->body_size);
        return NULL;
    default:
        return handler ? handler->arrived(lane, frame, body) : "it sent an unknown frame";
    }
}

/* The sender sees progress only in what it hears, and on a slow link one frame can outlast its
 * stall timeout. Repeating an ACK is harmless. */
static void payload_arriving(struct lane *lane)
{
    struct target *target = target_of(lane);
    int64_t now = clock_now();
    if (target->quiet_since && now - target->quiet_since < SIGN_OF_LIFE_AFTER)
        return;
    target->owes_ack |= target->quiet_since != 0;
    target->quiet_since = now;
}

static void frame_received(struct lane *lane, const struct frame *frame)
{
    struct target *target = target_of(lane);
    target->quiet_since = 0;
    const struct frame_handler *handler = lane_handler(lane, frame->type, false);
    if (handler && handler->received)
        handler->received(lane, frame);
    if (frame->type != FRAME_NOTIFY)
        return;
    if (!inbox_offer(&lane->net->dispatcher->inbox, &target->source, target->arriving))
        target_owe(lane, send_notification_refusal);
    target->arriving = NULL;
    /* Unless someone waits, ACKs are batched: each costs the sender a wake-up. */
    target->unconfirmed_bytes += frame->value;
    target->owes_ack |=
        frame->flags & FRAME_URGENT ||
        target->source.queued - target->notifications_confirmed >= NOTIFY_WINDOW / 4 ||
        target->unconfirmed_bytes >= NOTIFY_WINDOW_BYTES / 4;
}

static void held_notification_queued(struct inbox_source *source)
{
    struct target *target = CONTAINER_OF(source, struct target, source);
    target->owes_ack = true;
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
    return !target_of(lane)->answer;
}

static void welcome(struct lane *lane)
{
    struct welcome answer = {ANSWER_WELCOME, net_is_upgrade(lane->net, lane->transport),
                             .lost_queued = target_of(lane)->lost_queued};
    memcpy(answer.server_token, lane->net->contact.identity.server_token,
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
        acceptor_keep_receipt(lane->net, &target->hello, target->source.queued);
    inbox_withdraw(&lane->net->dispatcher->inbox, &target->source);

    lane_close(lane);
}

static void lost(struct lane *lane, tl_status status, const char *reason)
{
    log_write(&lane->context->log, status == TL_ERR_PROTOCOL ? LOG_WARN : LOG_DEBUG,
              "closed a %s link from '%s': %s", lane->transport->name, target_of(lane)->hello.name,
              reason);
    close_target(lane);
}

static void destroy(struct lane *lane)
{
    lane->net->target_count--;
    free(target_of(lane)->arriving);

    free(target_of(lane));
}

static const struct lane_role role = {.is_idle = is_idle,
                                      .begin = welcome,
                                      .shed = shed,
                                      .next_frame = next_frame,
                                      .has_frame = has_frame,
                                      .last_frame = send_ack,
                                      .may_receive = may_receive,
                                      .frame_arrived = frame_arrived,
                                      .payload_arriving = payload_arriving,
                                      .frame_received = frame_received,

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
    struct net *net = connection->net;
    if (net->target_count >= MAX_TARGETS)
        return FAIL(TL_ERR_LIMIT, "an agent accepts at most %d streams", MAX_TARGETS);
    struct target *target = calloc(1, sizeof *target);
    if (!target)
        return FAIL_NO_MEMORY("a connection");
    target->hello = *hello;
    target->lost_queued = lost_queued;
    target->lane.is_own = token_equal(hello->dialler, net->alias);
    target->source.released = held_notification_queued;
    tl_status status = lane_open(&target->lane, &role, connection, NULL);
    if (status)
        free(target);
    else
        net->target_count++;
    return status;
}

enum fence targets_fence(struct net *net, const struct hello *hello)
{
    enum fence fence = FENCE_CLEAR;
    struct lane *lane, *next;
    DL_FOREACH_SAFE (net->lanes, lane, next) {
        const struct hello *known = lane->role == &role ? &target_of(lane)->hello : NULL;
        if (!known || memcmp(known->dialler, hello->dialler, sizeof known->dialler) != 0)
            continue;
        if (known->attempt > hello->attempt)
            return FENCE_LATE;
        if (known->attempt == hello->attempt && known->lane != hello->lane)
            continue;
        if (lane->task.state == TASK_RUNNING || lane_has_busy_extension(lane))
            fence = FENCE_WAIT;
        close_target(lane);
    }
    return fence;
}

void targets_close_all(struct net *net)
{
    struct lane *lane, *next;
    DL_FOREACH_SAFE (net->lanes, lane, next) {
        if (lane->role == &role)
            close_target(lane);
    }
}
