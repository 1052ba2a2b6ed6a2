/* Notifications on their way out. Each has its own copy of the message, because a stream may be
 * half-way through sending it when its transfer is cancelled and released. */
#pragma once

#include "loop/context.h"

struct dispatcher;

struct notification {
    struct notification *prev, *next;
    /* In these states it belongs to its transfer, to an outbox, and to a lane. */
    enum { NOTIFICATION_HELD, NOTIFICATION_QUEUED, NOTIFICATION_SENT } state;
    tl_transfer *transfer; /* waits for the acknowledgement, if set */
    bool unattended;       /* sent without a handle */
    size_t size;
    char message[];
};

/* The notifications that wait for one receiver, in order. */
struct outbox {
    struct dispatcher *dispatcher;
    const char *receiver;
    /* Gets the queue moving. Returns the task that sends it, or NULL while there is no link. */
    struct task *(*wake)(struct outbox *outbox);
    bool gains_by_batching; /* each flush costs a system call */
    struct notification *queued;
    size_t weight;
    /* Requests of failed WRITEs that may still land. A notification may tell the receiver to reuse
     * its blocks, and a later WRITE may have the same ones, so both wait until there are none. */
    unsigned orphaned_writes;
    int64_t refused_at; /* 0 unless the receiver refused the latest unattended notification */
};

/* What a notification counts for in a backlog. */
static inline size_t notification_weight(const struct notification *notification)
{
    return sizeof *notification + notification->size;
}

tl_status notification_check_size(size_t size);
/* Makes a HELD notification. Errors: TL_ERR_LIMIT if the outbox's backlog is full. */
tl_status notification_new(struct outbox *outbox, const void *message, size_t size,
                           tl_transfer *transfer, struct notification **notification);
/* Frees a notification that is in no list, and has no transfer. */
void notification_free(struct dispatcher *dispatcher, struct notification *notification);
/* Parts a notification from its transfer, and frees it unless it has been sent. */
void notification_detach(struct outbox *outbox, struct notification *notification);
/* These two end a notification that is in no list, and its transfer, which they may free. */
void notification_confirm(struct outbox *outbox, struct notification *notification,
                          const char *transport);
void notification_refuse(struct outbox *outbox, struct notification *notification);

/* Queues a HELD notification. Returns what `wake` does. */
struct task *outbox_add(struct outbox *outbox, struct notification *notification);
/* Takes a notification out of the queue, for the caller to own. */
void outbox_remove(struct outbox *outbox, struct notification *notification);
/* Sends a notification that has no handle. May drop the lock. */
tl_status outbox_send(struct outbox *outbox, const void *message, size_t size);
/* Frees what is queued, none of which has a transfer any more. Returns how many there were. */
size_t outbox_clear(struct outbox *outbox);
/* Counts and logs unattended notifications that may not have arrived, if there are any. */
void outbox_report_lost(struct outbox *outbox, size_t count, const char *cause);

/* Sets up the outbox that delivers to the agent's own inbox. */
void outbox_init_local(struct dispatcher *dispatcher);
