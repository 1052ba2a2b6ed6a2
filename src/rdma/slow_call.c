#include "rdma/slow_call.h"

void slow_call_queue(struct slow_thread *thread, struct slow_call *call)
{
    if (call->prev)
        return;
    DL_APPEND(thread->calls, call);
    pthread_cond_signal(&thread->wake);
}

bool slow_call_withdraw(struct slow_thread *thread, struct slow_call *call)
{
    if (!call->prev)
        return false;
    DL_DELETE(thread->calls, call);
    call->prev = NULL;
    return true;
}

static void *run(void *argument)
{
    struct slow_thread *thread = argument;
    context_lock(thread->context);
    while (thread->calls || !thread->is_stopping) {
        struct slow_call *call = thread->calls;
        if (call && slow_call_withdraw(thread, call))
            call->run(call);
        else
            condition_wait(&thread->wake, &thread->context->progress.mutex, NEVER);
    }
    context_unlock(thread->context);
    return NULL;
}

tl_status slow_thread_start(struct slow_thread *thread, struct context *context)
{
    *thread = (struct slow_thread){context};
    condition_init(&thread->wake);
    tl_status status = system_start_thread(&thread->thread, &context->progress.cores, run, thread);
    if (status) {
        pthread_cond_destroy(&thread->wake);
        thread->context = NULL;
    }
    return status;
}

void slow_thread_stop(struct slow_thread *thread)
{
    struct context *context = thread->context;
    if (!context)
        return;
    thread->is_stopping = true;
    pthread_cond_signal(&thread->wake);
    context_unlock(context);
    pthread_join(thread->thread, NULL);
    context_lock(context);
    pthread_cond_destroy(&thread->wake);
    thread->context = NULL;
}
