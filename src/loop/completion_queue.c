#include "loop/completion_queue.h"

#include "platform/fd.h"

struct completion {
    struct completion *prev, *next;
    tl_queue *queue;
    uint64_t tag;
};

struct tl_queue {
    struct context *context; /* NULL once released */
    int fd;
    struct completion *ready;
    size_t outstanding;
};

static void deliver(struct completion *entry)
{
    tl_queue *queue = entry->queue;
    queue->outstanding--;
    if (queue->context) {
        if (!queue->ready)
            flag_set(queue->fd, true);
        DL_APPEND(queue->ready, entry);
        return;
    }
    free(entry);
    if (!queue->outstanding)
        free(queue);
}

void completions_deliver(struct completion **watchers)
{
    struct completion *entry, *next;
    DL_FOREACH_SAFE (*watchers, entry, next)
        deliver(entry);
    *watchers = NULL;
}

tl_status completion_queue_create(struct context *context, tl_queue **result)
{
    if (!context_is_ours(context))
        return context_closed_error(context);
    tl_queue *queue = malloc(sizeof *queue);
    if (!queue)
        return FAIL_NO_MEMORY("a queue");
    *queue = (tl_queue){.context = context, .fd = flag_open()};
    if (queue->fd < 0) {
        error_set("cannot create a queue's descriptor: %m");
        free(queue);
        return TL_ERR_SYSTEM;
    }
    context_hold(context);
    *result = queue;
    return TL_OK;
}

int tl_queue_fd(const tl_queue *queue)
{
    return queue && context_is_ours(queue->context) ? queue->fd : -1;
}

bool completion_queue_is_of(const tl_queue *queue, const struct context *context)
{
    return queue->context == context;
}

tl_status completion_queue_watch(tl_queue *queue, struct completion **watchers,
                                 condition_fn *has_ended, void *subject, uint64_t tag)
{
    struct context *context = queue->context;
    struct completion *entry = malloc(sizeof *entry);
    tl_status status = entry ? context_enter_any(context) : FAIL_NO_MEMORY("a queue entry");
    if (status) {
        free(entry);
        return status;
    }
    *entry = (struct completion){.queue = queue, .tag = tag};
    queue->outstanding++;
    if (has_ended(subject))
        deliver(entry);
    else
        DL_APPEND(*watchers, entry);
    context_unlock(context);
    return TL_OK;
}

tl_status tl_queue_take(tl_queue *queue, uint64_t *tag)
{
    REQUIRE(queue && tag);
    if (context_enter_any(queue->context))
        return TL_ERR_CLOSED;
    struct completion *entry = queue->ready;
    if (entry) {
        *tag = entry->tag;
        DL_DELETE(queue->ready, entry);
        if (!queue->ready)
            flag_set(queue->fd, false);
    }
    context_unlock(queue->context);
    tl_status status = entry ? TL_OK : TL_PENDING;
    free(entry);
    return status;
}

void tl_queue_release(tl_queue *queue)
{
    if (!queue || !context_is_ours(queue->context))
        return;
    struct context *context = queue->context;
    context_lock(context);
    struct completion *entry, *next;
    DL_FOREACH_SAFE (queue->ready, entry, next)
        free(entry);
    fd_close(&queue->fd);
    queue->context = NULL;
    if (!queue->outstanding)
        free(queue);
    context_unlock(context);
    context_drop(context);
}
