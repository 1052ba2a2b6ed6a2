/* Calls that may hang where no signal ends them, as on a disk.
 *
 * Python runs signal handlers only on its main thread. So that thread hands such a call to a
 * background thread, and waits where it can leave; other threads make the call themselves.
 */
#pragma once

#include "native.h"

#define MAX_CALL_SIZE 1024

/* The head of a struct that holds a call's arguments and results. The struct is copied to the
 * background thread and back, so it must not point into itself. */
struct background_call {
    /* Both functions run without the GIL. */
    tl_status (*run)(struct background_call *call);
    void (*undo)(struct background_call *call); /* after a success that nobody waits for; or NULL */
    PyObject *self, *arguments; /* own what the call borrows; `arguments` may be NULL */
    bool is_quick;              /* cannot hang, so the caller makes the call itself */
    bool keeps_gil;             /* the caller waits with the GIL, which holds os.environ still */
    bool starts_threads;        /* which would inherit a pinned thread's one core */
    atomic_bool is_abandoned;   /* for a long `run` to look at */
};

/* The call's status, with its message in tl_last_error(). TL_PENDING means that a signal's handler
 * has raised; the call then runs on, and holds `self` and `arguments` until it has returned. */
tl_status background_run(struct background_call *call, size_t size);

/* Like background_run(), for a function of the library's handle in `self`, and of a region. */
tl_status background_run_on(PyObject *self,
                            tl_status (*function)(void *handle, tl_region_id region),
                            tl_region_id region, bool is_quick);

/* Ends the idle thread, and drops the references of abandoned calls that have returned. */
void background_tidy(void);

/* For a thread that makes a call for an asyncio task: the thread's calls end early once the first
 * byte of `flag`, a bytearray, is set. The caller keeps the flag alive until it has passed None. */
PyObject *background_cancel_on(PyObject *module, PyObject *flag);
/* Whether the calling thread's flag is set. Needs no GIL. */
bool background_is_cancelled(void);
