#include "core/inlet.h"

#include "core/acceptor.h"
#include "core/gpu/serve.h"
#include "core/lease.h"
#include "core/lease_map.h"
#include "core/metrics.h"

#define SIGN_OF_LIFE_AFTER (50 * MILLISECOND)

#define MAX_INLETS 16384

struct inlet {
    struct lane lane;
    struct hello hello;
    uint64_t lost_notes_queued; /* for its welcome */

    enum {
        OWES_NOTHING,
        OWES_DATA,
        OWES_DONE_FOR_READ,
        OWES_DONE_FOR_WRITE,
        OWES_MAP,
        OWES_DONE_FOR_LEASE,
        OWES_NOTE_REFUSAL
    } owes;
    struct frame lease_answer;
    uint8_t *map;
    size_t map_size;
    bool may_lend;
    int64_t quiet_since; /* 0 unless a payload is coming in parts */

    struct letter *arriving;
    struct inbox_source source;
    uint64_t notes_confirmed;
    size_t unconfirmed_bytes;
    bool owes_confirmation, has_refused_notes;
    size_t padding; /* of the next confirmation */

    enum { GOAWAY_NONE, GOAWAY_DUE, GOAWAY_SENT } goaway;

    struct rdma_desk *desk;
};

static const struct lane_role role;

static struct inlet *inlet_of(const struct lane *lane)
{
    return CONTAINER_OF(lane, struct inlet, lane);
}

/* ---- Answers ---- */

static bool send_confirmation(struct lane *lane)
{
    struct inlet *inlet = inlet_of(lane);
    if (!inlet->owes_confirmation && inlet->notes_confirmed == inlet->source.queued)
        return false;
    inlet->owes_confirmation = false;
    inlet->notes_confirmed = inlet->source.queued;
    inlet->unconfirmed_bytes = 0;
    lane_send(lane, (struct frame){FRAME_NOTED, .value = inlet->source.queued},
              lane_padding(lane, inlet->padding));
    inlet->padding = 0;
    return true;
}

/* The refused notification takes its number now, so that no confirmation can cover it first. */
static void send_note_refusal(struct inlet *inlet)
{
    inlet->notes_confirmed = ++inlet->source.queued;
    inlet->unconfirmed_bytes = 0;
    inlet->has_refused_notes = true;
    inlet->owes = OWES_NOTHING;
    lane_send(
        &inlet->lane,
        (struct frame){FRAME_NOTED, .refusal = REFUSAL_INBOX_FULL, .value = inlet->source.queued},
        NULL);
}

static void send_goaway(struct inlet *inlet)
{
    inlet->goaway = GOAWAY_SENT;
    lane_send(&inlet->lane, (struct frame){.type = FRAME_GOAWAY}, NULL);
}

static void send_data(struct inlet *inlet)
{
    struct lane *lane = &inlet->lane;
    struct frame frame = {FRAME_DATA, .value = lane->out->access.vector.bytes};
    uint8_t *body = lane_body(lane);
    if (inlet->may_lend && lane_lend_payload(lane, &body))
        frame.flags = FRAME_LENT;
    lane_send(lane, frame, body);
    inlet->owes = OWES_DONE_FOR_READ;
}

/* The access is closed by now, and says whether it was revoked while its data moved. */
static void send_done(struct inlet *inlet)
{
    struct lane *lane = &inlet->lane;
    const struct access *access =
        inlet->owes == OWES_DONE_FOR_READ ? &lane->out->access : &lane->in->access;
    struct frame frame = {FRAME_DONE, .refusal = (uint8_t)access->refusal,
                          .value = access->refusal ? access->refused.key : 0};
    metrics_note_served(lane->agent, inlet->hello.name, lane->transport->name,
                        inlet->owes == OWES_DONE_FOR_WRITE, access->pieces.bytes, access->refusal);
    access_private(&lane->out->access, NULL, 0);
    lane_send(lane, frame, NULL);
    inlet->owes = OWES_NOTHING;
}

static void send_map(struct inlet *inlet)
{
    access_private(&inlet->lane.out->access, inlet->map, inlet->map_size);
    lane_send(&inlet->lane, (struct frame){FRAME_DATA, .value = inlet->map_size}, NULL);
    inlet->owes = OWES_DONE_FOR_LEASE;
}

static void send_lease_answer(struct inlet *inlet)
{
    free(inlet->map);
    inlet->map = NULL;
    access_private(&inlet->lane.out->access, NULL, 0);
    lane_send(&inlet->lane, inlet->lease_answer, NULL);
    inlet->owes = OWES_NOTHING;
}

static bool desk_has_frame(const struct inlet *inlet)
{
    return inlet->desk && rdma_desk_has_frame(inlet->desk);
}

static bool has_frame(const struct lane *lane)
{
    return inlet_of(lane)->owes || inlet_of(lane)->owes_confirmation || serve_has_answer(lane) ||
           desk_has_frame(inlet_of(lane)) || inlet_of(lane)->goaway == GOAWAY_DUE;
}

static bool next_frame(struct lane *lane)
{
    struct inlet *inlet = inlet_of(lane);
    if (inlet->owes == OWES_DATA)
        send_data(inlet);
    else if (inlet->owes == OWES_MAP)
        send_map(inlet);
    else if (inlet->owes == OWES_DONE_FOR_LEASE)
        send_lease_answer(inlet);
    else if (inlet->owes == OWES_NOTE_REFUSAL)
        send_note_refusal(inlet);
    else if (inlet->owes)
        send_done(inlet);
    else if (serve_has_answer(lane))
        serve_answer(lane, inlet->hello.name);
    else if (desk_has_frame(inlet))
        rdma_desk_send(inlet->desk);
    else if (inlet->goaway == GOAWAY_DUE)
        send_goaway(inlet);
    else
        return inlet->owes_confirmation && send_confirmation(lane);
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
    if (!lane->gpu.jobs || inlet_of(lane)->owes == OWES_NOTE_REFUSAL)
        return !lane->out->busy && !inlet_of(lane)->owes;
    if (lane->in->stage == AT_HEADER || frame->type == FRAME_NOTE || frame->type == FRAME_PING ||
        frame->type == FRAME_ASK)
        return true;
    return frame_needs_job(frame) && lane->gpu.job_count < LANE_JOBS;
}

/* The peer's GPU will do the copying, so the answer only says that the regions are there. */
static const char *mapped_read_arrived(struct inlet *inlet, struct reader *body)
{
    struct access *access = &inlet->lane.out->access;
    if (!regions_decode(body, &access->pieces))
        return "it sent a malformed list of regions";
    access_open(inlet->lane.agent, access, ACCESS_GPU | lane_trust(&inlet->lane), NULL);
    access_close(inlet->lane.agent, access);
    access->pieces.bytes = 0; /* how much it will copy is not told */
    inlet->owes = OWES_DONE_FOR_READ;
    return NULL;
}

static const char *request_arrived(struct inlet *inlet, const struct frame *frame,
                                   struct reader *body)
{
    static const char malformed[] = "it sent a malformed list of blocks";
    struct lane *lane = &inlet->lane;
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
    inlet->may_lend = frame->flags & FRAME_LENT;
    inlet->owes = granted ? OWES_DATA : OWES_DONE_FOR_READ;
    return NULL;
}

static enum refusal locate(struct inlet *inlet, uint64_t key)
{
    tl_lease *lease;
    enum refusal refusal = lease_find(inlet->lane.agent, key, TL_LEASE_READ, &lease);
    if (refusal)
        return refusal;
    if (lease_map_holds(lease->blocks))
        inlet->map = lease_map_encode(lease->blocks, &inlet->map_size);
    return inlet->map ? REFUSAL_NONE : REFUSAL_UNMAPPED;
}

static const char *question_arrived(struct inlet *inlet, const struct frame *frame,
                                    struct reader *body)
{
    bool is_use = frame->type == FRAME_USE, by_map = frame->flags & FRAME_MAPPED;
    uint64_t use = is_use ? read_u64(body) : 0;
    if (body->overrun || body->left)
        return "it sent a malformed question about a lease";
    enum refusal refusal = is_use ? lease_count_use(inlet->lane.agent, frame->value, use, by_map)
                                  : locate(inlet, frame->value);
    if (!is_use || by_map) /* so that a flood of them, which look at every run, ends a turn */
        inlet->lane.budget = MIN(inlet->lane.budget, 1);
    inlet->lease_answer =
        (struct frame){FRAME_DONE, .refusal = (uint8_t)refusal, .value = frame->value};
    inlet->owes = inlet->map ? OWES_MAP : OWES_DONE_FOR_LEASE;
    return NULL;
}

static const char *note_arrived(struct inlet *inlet, uint64_t size)
{
    if (size > TL_MAX_NOTIFICATION || inlet->source.held_count >= NOTE_WINDOW ||
        inlet->source.held_bytes >= NOTE_WINDOW_BYTES || inlet->hello.lane)
        return "it sent a notification past the limits";
    void *message;
    inlet->arriving = letter_new(inlet->hello.name, size, &message);
    if (!inlet->arriving)
        return "there is no memory for its notification";
    access_private(&inlet->lane.in->access, message, size);
    return NULL;
}

static const char *frame_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    struct inlet *inlet = inlet_of(lane);
    inlet->goaway = GOAWAY_NONE;
    if (frame_needs_job(frame))
        return serve_arrived(lane, frame, body);
    if (frame->type == FRAME_READ && (frame->flags & FRAME_MAPPED))
        return mapped_read_arrived(inlet, body);
    switch (frame->type) {
    case FRAME_READ:
    case FRAME_WRITE:
        return request_arrived(inlet, frame, body);
    case FRAME_USE:
    case FRAME_LOCATE:
        return question_arrived(inlet, frame, body);
    case FRAME_NOTE:
        return note_arrived(inlet, frame->value);
    case FRAME_PING:
        inlet->owes_confirmation = true;
        inlet->padding = MAX(inlet->padding, frame->body_size);
        return NULL;
    case FRAME_TALLY:
        metrics_note_read_one_sidedly(lane->agent, inlet->hello.name, lane->transport->name,
                                      read_u64(body), frame->value);
        return NULL;
    case FRAME_ASK:
        return rdma_desk_hear(&inlet->desk, lane, frame);
    default:
        return "it sent an unknown frame";
    }
}

/* The sender sees progress only in what it hears, and on a slow link one frame can outlast its
 * stall timeout. Repeating a confirmation is harmless. */
static void payload_arriving(struct lane *lane)
{
    struct inlet *inlet = inlet_of(lane);
    int64_t now = clock_now();
    if (inlet->quiet_since && now - inlet->quiet_since < SIGN_OF_LIFE_AFTER)
        return;
    inlet->owes_confirmation |= inlet->quiet_since != 0;
    inlet->quiet_since = now;
}

static void frame_received(struct lane *lane, const struct frame *frame)
{
    struct inlet *inlet = inlet_of(lane);
    inlet->quiet_since = 0;
    if (frame_needs_job(frame))
        serve_received(lane, frame);
    else if (frame->type == FRAME_WRITE)
        inlet->owes = OWES_DONE_FOR_WRITE;
    if (frame->type != FRAME_NOTE)
        return;
    if (!inbox_offer(lane->agent, &inlet->source, inlet->arriving))
        inlet->owes = OWES_NOTE_REFUSAL;
    inlet->arriving = NULL;
    /* Unless someone waits, confirmations are batched: each costs the sender a wake-up. */
    inlet->unconfirmed_bytes += frame->value;
    inlet->owes_confirmation |= frame->flags & FRAME_URGENT ||
                                inlet->source.queued - inlet->notes_confirmed >= NOTE_WINDOW / 4 ||
                                inlet->unconfirmed_bytes >= NOTE_WINDOW_BYTES / 4;
}

static void held_note_queued(struct inbox_source *source)
{
    struct inlet *inlet = CONTAINER_OF(source, struct inlet, source);
    inlet->owes_confirmation = true;
    task_wake(&inlet->lane.task);
}

/* ---- Life ---- */

static bool is_streaming(const struct lane *lane)
{
    return lane->in->frame.flags & FRAME_MORE || lane->in->access.vector.bytes ||
           lane->out->access.vector.bytes;
}

static bool is_idle(const struct lane *lane)
{
    return !inlet_of(lane)->owes;
}

static void welcome(struct lane *lane)
{
    struct welcome answer = {ANSWER_WELCOME,
                             .lost_notes_queued = inlet_of(lane)->lost_notes_queued};
    memcpy(answer.countersign, lane->agent->contact.identity.countersign,
           sizeof answer.countersign);
    uint8_t bytes[WELCOME_SIZE];
    welcome_encode(bytes, &answer);
    connection_send(lane->connection, bytes, sizeof bytes);
}

static bool shed(struct lane *lane)
{
    struct inlet *inlet = inlet_of(lane);
    if (inlet->goaway)
        return false;
    inlet->goaway = GOAWAY_DUE;
    task_wake(&lane->task);
    return true;
}

static void close_inlet(struct lane *lane)
{
    struct inlet *inlet = inlet_of(lane);
    /* A count could not say which were refused, so the dialler then learns nothing. */
    if (!inlet->hello.lane && !lane->task.ended && !inlet->has_refused_notes)
        acceptor_keep_receipt(lane->agent, &inlet->hello, inlet->source.queued);
    inbox_withdraw(&lane->agent->inbox, &inlet->source);
    rdma_desk_close(inlet->desk);
    inlet->desk = NULL;
    lane_close(lane);
}

static void lost(struct lane *lane, tl_status status, const char *reason)
{
    log_write(&lane->agent->log, status == TL_ERR_PROTOCOL ? LOG_WARN : LOG_DEBUG,
              "closed a %s link from '%s': %s", lane->transport->name, inlet_of(lane)->hello.name,
              reason);
    close_inlet(lane);
}

static void destroy(struct lane *lane)
{
    lane->agent->inlet_count--;
    letter_free(inlet_of(lane)->arriving);
    free(inlet_of(lane)->map);
    free(inlet_of(lane));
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

tl_status inlet_prepare(struct connection *connection, unsigned lane)
{
    return connection_prepare(connection, lane, lane_pages_size(&role));
}

tl_status inlet_open(struct connection *connection, const struct hello *hello,
                     uint64_t lost_notes_queued)
{
    tl_agent *agent = connection->agent;
    if (agent->inlet_count >= MAX_INLETS)
        return FAIL(TL_ERR_LIMIT, "an agent accepts at most %d streams", MAX_INLETS);
    struct inlet *inlet = calloc(1, sizeof *inlet);
    if (!inlet)
        return FAIL_NO_MEMORY("a connection");
    inlet->hello = *hello;
    inlet->lost_notes_queued = lost_notes_queued;
    inlet->lane.is_own = token_equal(hello->dialler, agent->alias);
    inlet->source.released = held_note_queued;
    tl_status status = lane_open(&inlet->lane, &role, connection);
    if (status)
        free(inlet);
    else
        agent->inlet_count++;
    return status;
}

enum fence inlets_fence(tl_agent *agent, const struct hello *hello)
{
    enum fence fence = FENCE_CLEAR;
    struct lane *lane, *next;
    DL_FOREACH_SAFE (agent->lanes, lane, next) {
        const struct hello *known = lane->role == &role ? &inlet_of(lane)->hello : NULL;
        if (!known || memcmp(known->dialler, hello->dialler, sizeof known->dialler) != 0)
            continue;
        if (known->attempt > hello->attempt)
            return FENCE_LATE;
        if (known->attempt == hello->attempt && known->lane != hello->lane)
            continue;
        if (lane->task.state == TASK_RUNNING || lane->gpu.jobs)
            fence = FENCE_WAIT;
        close_inlet(lane);
    }
    return fence;
}

void inlets_close_all(tl_agent *agent)
{
    struct lane *lane, *next;
    DL_FOREACH_SAFE (agent->lanes, lane, next) {
        if (lane->role == &role)
            close_inlet(lane);
    }
}
