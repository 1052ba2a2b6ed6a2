/* The layout of towline.Transfer, which a NIXL request extends. */
#pragma once

#include "native.h"

/* Cancelling or freeing a transfer that has ended needs no call that takes the agent's lock. To
 * know that without asking, posts are counted once they return, and a wait that sees an end notes
 * the count that it began with. */
struct transfer {
    struct handle handle;
    atomic_uint posts, posts_ended;
    atomic_uint posting; /* threads that are half-way through a post */
};

#define TRANSFER(object) ((struct transfer *)(object))

static inline void note_end(PyObject *self, unsigned posts)
{
    atomic_store_explicit(&TRANSFER(self)->posts_ended, posts, memory_order_release);
}

void transfer_dealloc(PyObject *self);
