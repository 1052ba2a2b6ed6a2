/* A notification on its way out. It has its own copy of the message, because a stream may be
 * half-way through it when its transfer is cancelled and released. */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

struct notification {
    struct notification *prev, *next;
    enum {
        NOTIFICATION_HELD,
        NOTIFICATION_QUEUED,
        NOTIFICATION_SENT
    } state;               /* owned by: transfer, session, initiator */
    tl_transfer *transfer; /* waits for the confirmation, if set */
    bool unattended;       /* sent without a handle */
    size_t size;
    char message[];
};

/* What a notification counts for in a backlog. */
static inline size_t notification_weight(const struct notification *notification)
{
    return sizeof *notification + notification->size;
}
