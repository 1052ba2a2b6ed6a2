/* Carries the messages of borrowers and lenders over a lane that cannot pass a socket.
 *
 * A relay holds one end of a socket pair, and has a twin at the lane's other end. A frame's value
 * numbers the two, with its lowest bit set if the target's side has the borrower; the first frame
 * with a new number opens a lender. An empty body says that the sender's socket has hung up. When
 * the lane closes, so do its relays, and all their loans end.
 *
 * No transfer's stall timer covers a recall or an idle borrower's question, and TCP sends no
 * keepalive while their bytes are unacknowledged. So the relays watch the link after each message.
 */
#include "exec/gpu/gpu.h"
#include "platform/fd.h"

#include <errno.h>
#include <sys/epoll.h>

#define MAX_RELAYS 256 /* on one lane */
/* Only recalls come unasked, and there is at most one for each loan. */
#define MAX_QUEUED_BYTES (2 * MAX_LOANS * sizeof(struct loan_message))
/* A link looks down only once the kernel has retransmitted, which may take this long. */
#define WATCH_TIME (2 * SECOND)

_Static_assert(sizeof(struct loan_validation) <= MAX_BODY_SIZE, "a message fits in a body");

struct queued_message {
    struct queued_message *prev, *next;
    size_t size;
    char bytes[];
};

struct relay {
    struct task task;
    struct watch watch;
    struct relays *all; /* NULL once it has left the lane */
    struct relay *prev, *next;
    uint64_t number;
    struct queued_message *queued; /* for the socket */
    bool is_readable, has_hung_up, twin_has_hung_up;
};

struct relays {
    struct lane_extension extension;
    bool is_target;
    struct relay *list;
    size_t count, queued_bytes;
    uint64_t opened; /* by borrowers at this end */
    struct timer link_timer;
    int64_t watch_until, down_since; /* the second is 0 while the link looks up */
};

/* ---- Watching the link ---- */

static void schedule_check(struct relays *all, int64_t now)
{
    struct context *context = all->extension.lane->context;
    if (!all->link_timer.running)
        timer_start(&context->progress.timers, &all->link_timer,
                    clock_after(now, context->options.stall_timeout / 8));
}

/* A frozen peer's kernel still acknowledges, so that peer keeps its link and its loans. */
static void check_link(struct timer *timer)
{
    struct relays *all = CONTAINER_OF(timer, struct relays, link_timer);
    struct lane *lane = all->extension.lane;
    if (lane->task.ended)
        return;
    int64_t now = clock_now();
    all->down_since = lane->transport->is_down(lane->stream) ? all->down_since ?: now : 0;
    if (all->down_since && now - all->down_since >= lane->context->options.stall_timeout)
        lane->role->lost(lane, TL_ERR_DISCONNECTED,
                         "its host has acknowledged nothing for `stall_timeout`");
    else if (all->down_since || now < all->watch_until)
        schedule_check(all, now);
}

static void watch_link(struct relays *all)
{
    if (!all->extension.lane->transport->is_down)
        return;
    int64_t now = clock_now();
    all->watch_until = now + WATCH_TIME;
    all->link_timer.fire = check_link;
    schedule_check(all, now);
}

/* ---- Closing ---- */

static void dequeue(struct relay *relay)
{
    struct queued_message *message = relay->queued;
    DL_DELETE(relay->queued, message);
    relay->all->queued_bytes -= sizeof *message + message->size;
    free(message);
}

static void close_relay(struct relay *relay)
{
    struct relays *all = relay->all;
    while (relay->queued)
        dequeue(relay);
    DL_DELETE(all->list, relay);
    all->extension.keeps_lane = --all->count;
    relay->all = NULL;
    task_end(&relay->task);
}

/* ---- From the lane to the socket ---- */

/* What a closed socket refuses is dropped, since its hanging up is on the way to the twin. */
static void deliver(struct relay *relay)
{
    for (const struct queued_message *message; (message = relay->queued); dequeue(relay)) {
        if (!message->size)
            shutdown(relay->watch.fd, SHUT_WR);
        else if (!fd_send_message(relay->watch.fd, message->bytes, message->size, -1) &&
                 errno == EAGAIN)
            return;
    }
    if (relay->has_hung_up && relay->twin_has_hung_up)
        close_relay(relay);
}

static bool run(struct task *task, bool brief)
{
    struct relay *relay = CONTAINER_OF(task, struct relay, task);
    if (relay->all)
        deliver(relay);
    return false;
}

static void destroy(struct task *task)
{
    struct relay *relay = CONTAINER_OF(task, struct relay, task);
    watch_stop(&relay->watch);
    fd_close(&relay->watch.fd);
    free(relay);
}

/* ---- From the socket to the lane ---- */

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct relay *relay = CONTAINER_OF(watch, struct relay, watch);
    if (!relay->all)
        return;
    if (events & ~(uint32_t)EPOLLOUT && !relay->has_hung_up) {
        relay->is_readable = true;
        task_wake(&relay->all->extension.lane->task);
    }
    if (relay->queued)
        task_wake(&relay->task);
}

static struct relay *readable_relay(const struct lane_extension *extension)
{
    struct relay *relay;
    DL_SEARCH_SCALAR(((const struct relays *)extension)->list, relay, is_readable, true);
    return relay;
}

static bool has_frame(const struct lane_extension *extension)
{
    return readable_relay(extension);
}

static void send_frame(struct lane_extension *extension)
{
    struct relay *relay = readable_relay(extension);
    uint8_t *body = lane_body(extension->lane);
    ssize_t size = recv(relay->watch.fd, body, sizeof(struct loan_validation), MSG_DONTWAIT);
    /* A reset is reported once, ahead of any messages that are still queued. */
    relay->is_readable = size > 0 || (size < 0 && errno == ECONNRESET);
    if (size < 0 && (errno == EAGAIN || errno == ECONNRESET))
        return;
    struct frame frame = {relay->all->is_target ? FRAME_LOAN_BACK : FRAME_LOAN,
                          .value = relay->number};
    lane_send_private(extension->lane, frame, body + MAX(size, 0), NULL, 0);
    watch_link(relay->all);
    relay->has_hung_up = size <= 0;
    deliver(relay);
}

static void close_all(struct lane_extension *extension)
{
    struct relays *all = (struct relays *)extension;
    timer_stop(&extension->lane->context->progress.timers, &all->link_timer);
    while (all->list)
        close_relay(all->list);
    lane_drop_extension(extension);
}

/* ---- Opening ---- */

static struct relays *relays_of(struct lane *lane, bool is_target)
{
    static const struct lane_extension_ops ops = {has_frame, send_frame, .close = close_all};
    struct relays *all = lane_extension(lane, &ops) ?: lane_add_extension(lane, &ops, sizeof *all);
    if (all)
        all->is_target = is_target;
    return all;
}

/* Takes over the socket. */
static tl_status add_relay(struct relays *all, uint64_t number, int socket)
{
    static const struct task_ops ops = {run, NULL, destroy};
    struct relay *relay = all && all->count < MAX_RELAYS ? calloc(1, sizeof *relay) : NULL;
    if (!relay) {
        fd_close(&socket);
        return FAIL(TL_ERR_LIMIT, "out of memory, or %d borrowers use that link", MAX_RELAYS);
    }
    struct loop *loop = all->extension.lane->context->progress.loops;
    *relay = (struct relay){{.ops = &ops, .loop = loop, .is_event_driven = true},
                            {.fd = socket, .ready = socket_ready},
                            all,
                            .number = number};
    DL_APPEND(all->list, relay);
    all->extension.keeps_lane = ++all->count;
    tl_status status = watch_start(loop, &relay->watch, EPOLLIN | EPOLLOUT | EPOLLRDHUP);
    if (status)
        close_relay(relay);
    return status;
}

tl_status relay_open(struct lane *lane, bool is_target, int socket)
{
    struct relays *all = relays_of(lane, is_target);
    return add_relay(all, all ? 2 * all->opened++ + is_target : 0, socket);
}

static tl_status open_lender(struct relays *all, uint64_t number)
{
    int ends[2];
    if (!fd_open_pair(ends))
        return FAIL(TL_ERR_SYSTEM, "cannot open a socket pair for its loans: %m");
    lender_open(gpu_executor_of(all->extension.lane->net), ends[0], true);
    return add_relay(all, number, ends[1]);
}

const char *relay_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    struct relays *all = relays_of(lane, frame->type == FRAME_LOAN);
    if (!all)
        return "there is no memory for its loans";
    struct relay *relay;
    DL_SEARCH_SCALAR(all->list, relay, number, frame->value);
    if (!relay && frame->value % 2 != all->is_target) {
        if (open_lender(all, frame->value))
            return tl_last_error();
        relay = all->list->prev;
    }
    if (!relay || relay->twin_has_hung_up || all->queued_bytes > MAX_QUEUED_BYTES)
        return "it sent a message about loans that nothing awaits";
    struct queued_message *message = malloc(sizeof *message + body->left);
    if (!message)
        return "there is no memory for its loans";
    message->size = body->left;
    read_bytes(body, message->bytes, message->size);
    DL_APPEND(relay->queued, message);
    all->queued_bytes += sizeof *message + message->size;
    relay->twin_has_hung_up = !message->size;
    deliver(relay);
    return NULL;
}
