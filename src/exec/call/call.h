/* Remote procedure calls between the services of two agents, on lane 0.
 *
 * A call is a transfer without bytes, so it dials, stalls, fails and is cancelled like any other.
 * It is sent again after a path is lost, and must be harmless to repeat. Replies come in any order,
 * so a callee may hold a call; but only briefly, so that a cancelled one leaves the window.
 */
#pragma once

#include "net/net.h"

#define CALL_BYTES (20 * KIB) /* in a request, or in a reply */
#define CALL_WINDOW 256       /* unanswered on one lane */

/* ---- The caller's side, without the lock ---- */

struct remote_call {
    tl_transfer *transfer; /* NULL unless posted; it fails with the callee's error */
    uint64_t key;
    struct iovec request, reply;
};

/* Releases what the call had before, and posts it. The call must then stay where it is. */
tl_status call_post(struct remote_call *call, tl_peer *peer, uint64_t key, const void *request,
                    size_t size);
/* Cancels the call if it is live. It may be posted again. */
void call_release(struct remote_call *call);

/* For a call that has succeeded. An empty reply means that it was held in vain: ask again. */
static inline struct reader call_reply(const struct remote_call *call)
{
    return (struct reader){call->reply.iov_base, call->reply.iov_len};
}

/* ---- The callee's side, with the lock ---- */

/* A call that has arrived. Its callee owns it, and ends it with a reply or a refusal. */
struct inbound {
    struct inbound *prev, *next; /* in `struct held_calls`, and later among its link's replies */
    struct inbound *prev_open, *next_open;
    struct caller *caller; /* stands for the link; NULL once that has closed */
    uint64_t number;
    tl_status status;
    struct iovec reply;
    size_t size;
    uint8_t request[];
};

struct callee {
    uint64_t key; /* random: knowing it is the permission to call */
    /* Neither may drop the lock. */
    void (*called)(struct callee *callee, struct inbound *call);
    void (*hung_up)(struct callee *callee, const struct caller *caller);
    struct callee *prev, *next;
};

struct callees {
    struct protocol protocol;
    struct callee *list;
};

void callees_init(struct callees *callees, struct net *net);

void inbound_reply(struct inbound *call, const void *reply, size_t size);
/* The text, of up to MAX_REASON bytes, becomes the cause of the caller's failure. */
PRINTF_LIKE(3) void inbound_refuse(struct inbound *call, tl_status status, const char *format, ...);

/* Calls that wait for something. Every 100 ms, all get an empty reply. */
struct held_calls {
    struct context *context;
    struct inbound *calls;
    struct timer timer;
};

void calls_hold(struct held_calls *held, struct inbound *call);
/* Takes the oldest call out, or gives NULL. */
struct inbound *calls_take(struct held_calls *held);
/* Passes each call to the callee again. */
void calls_retry(struct held_calls *held, struct callee *callee);
/* Gives each call its empty reply now, and stops the timer. */
void calls_dismiss(struct held_calls *held);

/* call.c: the handler of REPLY frames. */
const char *reply_arrived(struct lane *lane, const struct frame *frame, struct reader *body);
