/* Calls that may hang where no signal ends them, as on a disk.
 *
 * Python runs signal handlers only on its main thread. So that thread hands such a call to a
 * background thread, and waits where it can leave; other threads make the call themselves.
 */
#pragma once

#include "native.h"

/* The head of a block from calloc(), which holds the call's arguments and results. */
struct background_call {
    /* These two are called without the GIL. */
    tl_status (*run)(struct background_call *call);
    void (*undo)(struct background_call *call); /* after a success that nobody waits for; or NULL */
    bool keeps_gil;           /* the caller waits with the GIL, which holds os.environ still */
    bool starts_threads;      /* which would inherit a pinned thread's one core */
    atomic_bool is_abandoned; /* for a long `run` to look at */

    struct background_call *next;
    PyObject *self, *arguments; /* own what the call borrows */
    bool has_run;
    tl_status status;
    char failure[TL_MAX_MESSAGE + 1];
};

/* True if the call has succeeded, and the caller then frees it. Otherwise the call is no longer the
 * caller's, and the exception is its failure's or a signal handler's. */
bool background_call_make(struct background_call *call, PyObject *self, PyObject *arguments);
