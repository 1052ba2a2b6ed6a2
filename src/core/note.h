/* A notification on its way out. It has its own copy of the message, because a stream may be
 * half-way through it when its transfer is cancelled and released. */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

struct note {
    struct note *prev, *next;
    enum { NOTE_HELD, NOTE_QUEUED, NOTE_SENT } state; /* owned by: transfer, session, outlet */
    tl_transfer *transfer;                            /* waits for the confirmation, if set */
    bool unattended;                                  /* sent without a handle */
    size_t size;
    char message[];
};

/* What a note counts for in a backlog. */
static inline size_t note_weight(const struct note *note)
{
    return sizeof *note + note->size;
}
