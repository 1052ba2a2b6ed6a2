/* The callee's side of a call. */
#include "exec/call/call.h"
#include "net/lane.h"

#include <stdarg.h>
#include <stdio.h>

#define HOLD_TIME (100 * MILLISECOND)

_Static_assert(CALL_BYTES + sizeof(uint64_t) <= MAX_BODY_SIZE, "a call is one frame's body");

struct caller {
    struct lane_extension extension;
    struct inbound *open;    /* that their callees have yet to end */
    struct inbound *replies; /* to be sent */
    unsigned count;          /* of both */
};

static const struct protocol_ops protocol_ops;

static struct callee *callees_of(const struct lane *lane)
{
    return CONTAINER_OF(net_protocol(lane->net, &protocol_ops), struct callees, protocol)->list;
}

static void free_call(struct inbound *call)
{
    free(call->reply.iov_base);
    free(call);
}

static void end_call(struct inbound *call, tl_status status, const void *reply, size_t size)
{
    struct caller *caller = call->caller;
    assert(size <= CALL_BYTES);
    if (!caller) {
        free_call(call);
        return;
    }
    call->status = status;
    if (size && (call->reply.iov_base = malloc(size)))
        memcpy(call->reply.iov_base, reply, call->reply.iov_len = size);
    else if (size)
        call->status = TL_ERR_NO_MEMORY;
    DL_DELETE2(caller->open, call, prev_open, next_open);
    DL_APPEND(caller->replies, call);
    task_wake(&caller->extension.lane->task);
}

void inbound_reply(struct inbound *call, const void *reply, size_t size)
{
    end_call(call, TL_OK, reply, size);
}

void inbound_refuse(struct inbound *call, tl_status status, const char *format, ...)
{
    char reason[MAX_REASON + 1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    end_call(call, status, reason, strlen(reason));
}

/* ---- Holding calls ---- */

static void hold_time_passed(struct timer *timer)
{
    calls_dismiss(CONTAINER_OF(timer, struct held_calls, timer));
}

void calls_hold(struct held_calls *held, struct inbound *call)
{
    DL_APPEND(held->calls, call);
    held->timer.fire = hold_time_passed;
    if (!held->timer.running)
        timer_start(&held->context->progress.timers, &held->timer, clock_now() + HOLD_TIME);
}

struct inbound *calls_take(struct held_calls *held)
{
    struct inbound *call = held->calls;
    if (call)
        DL_DELETE(held->calls, call);
    return call;
}

void calls_retry(struct held_calls *held, struct callee *callee)
{
    struct inbound *calls = held->calls, *call, *next;
    held->calls = NULL;
    DL_FOREACH_SAFE (calls, call, next)
        callee->called(callee, call);
}

void calls_dismiss(struct held_calls *held)
{
    timer_stop(&held->context->progress.timers, &held->timer);
    for (struct inbound *call; (call = calls_take(held));)
        inbound_reply(call, NULL, 0);
}

/* ---- The lane ---- */

static bool has_reply(const struct lane_extension *extension)
{
    return ((const struct caller *)extension)->replies;
}

static void send_reply(struct lane_extension *extension)
{
    struct caller *caller = (struct caller *)extension;
    struct inbound *call = caller->replies;
    DL_DELETE(caller->replies, call);
    caller->count--;
    uint8_t *body = lane_body(extension->lane);
    write_u8(&body, (uint8_t)-call->status);
    if (call->reply.iov_len)
        write_bytes(&body, call->reply.iov_base, call->reply.iov_len);
    lane_send_private(extension->lane, (struct frame){FRAME_REPLY, .value = call->number}, body,
                      NULL, 0);
    free_call(call);
}

static void hang_up(struct lane_extension *extension)
{
    struct caller *caller = (struct caller *)extension;
    struct inbound *call, *next;
    DL_FOREACH2 (caller->open, call, next_open)
        call->caller = NULL;
    DL_FOREACH_SAFE (caller->replies, call, next)
        free_call(call);
    for (struct callee *callee = callees_of(extension->lane); callee; callee = callee->next)
        callee->hung_up(callee, caller);
    lane_drop_extension(extension);
}

static const char *call_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    static const struct lane_extension_ops ops = {has_reply, send_reply, .close = hang_up};
    uint64_t key = read_u64(body);
    struct caller *caller =
        lane_extension(lane, &ops) ?: lane_add_extension(lane, &ops, sizeof *caller);
    if (body->overrun || (caller && caller->count >= CALL_WINDOW))
        return "it sent a malformed call, or too many";
    struct inbound *call = caller ? malloc(sizeof *call + body->left) : NULL;
    if (!call)
        return "there is no memory for its call";
    *call = (struct inbound){.caller = caller, .number = frame->value, .size = body->left};
    memcpy(call->request, body->next, body->left);
    caller->count++;
    DL_APPEND2(caller->open, call, prev_open, next_open);
    struct callee *callee;
    DL_SEARCH_SCALAR(callees_of(lane), callee, key, key);
    if (callee)
        callee->called(callee, call);
    else
        inbound_refuse(call, TL_ERR_STALE, "it has withdrawn what was asked for");
    return NULL;
}

static const struct frame_handler handlers[] = {
    {FRAME_CALL, .is_unordered = true, .arrived = call_arrived},
    {FRAME_REPLY, .is_from_target = true, .arrived = reply_arrived},
    {0}};

static const struct protocol_ops protocol_ops = {handlers};

void callees_init(struct callees *callees, struct net *net)
{
    *callees = (struct callees){{&protocol_ops}};
    net_add_protocol(net, &callees->protocol);
}
