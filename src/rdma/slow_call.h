/* A thread that makes slow calls into the RDMA library, in order. */
#pragma once

#include "loop/context.h"

struct slow_call {
    struct slow_call *prev, *next;       /* `prev` is NULL unless the call is queued */
    void (*run)(struct slow_call *call); /* has the lock, and drops it for the slow part */
};

struct slow_thread {
    struct context *context; /* NULL unless the thread runs */
    pthread_t thread;
    pthread_cond_t wake;
    struct slow_call *calls;
    bool is_stopping;
};

/* Called without the lock. The thread blocks all signals, and so do threads that its calls start.
 */
tl_status slow_thread_start(struct slow_thread *thread, struct context *context);
/* Returns once the queued calls have run. Drops the lock. Ignores a thread that never started. */
void slow_thread_stop(struct slow_thread *thread);

/* Does nothing if the call is queued already. */
void slow_call_queue(struct slow_thread *thread, struct slow_call *call);
/* False if the call is not queued, because it is running or has run. */
bool slow_call_withdraw(struct slow_thread *thread, struct slow_call *call);
