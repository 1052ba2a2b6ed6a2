/* Completion queues. An entry is allocated when watching starts, so ending a transfer cannot fail.
 * A released queue lasts until its last entry has come in. */
#include "platform/fd.h"
#include "region/lease.h"
#include "transfer/transfer.h"

struct queue_entry {
    struct queue_entry *prev, *next;
    tl_queue *queue;
    uint64_t tag;
};

struct tl_queue {
    tl_agent *agent; /* NULL once released */
    int fd;
    struct queue_entry *ready;
    size_t outstanding;
};

static void deliver(struct queue_entry *entry)
{
    tl_queue *queue = entry->queue;
    queue->outstanding--;
    if (queue->agent) {
        if (!queue->ready)
            flag_set(queue->fd, true);
        DL_APPEND(queue->ready, entry);
        return;
    }
    free(entry);
    if (!queue->outstanding)
        free(queue);
}

void queue_entries_deliver(struct queue_entry *entries)
{
    struct queue_entry *entry, *next;
    DL_FOREACH_SAFE (entries, entry, next)
        deliver(entry);
}

tl_status tl_queue_create(tl_agent *agent, tl_queue **result)
{
    REQUIRE(agent && result);
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    tl_queue *queue = malloc(sizeof *queue);
    if (!queue)
        return FAIL_NO_MEMORY("a queue");
    *queue = (tl_queue){.agent = agent, .fd = flag_open()};
    if (queue->fd < 0) {
        error_set("cannot create a queue's descriptor: %m");
        free(queue);
        return TL_ERR_SYSTEM;
    }
    agent_hold(agent);
    *result = queue;
    return TL_OK;
}

int tl_queue_fd(const tl_queue *queue)
{
    return queue && agent_is_ours(queue->agent) ? queue->fd : -1;
}

/* Of the transfer, or else of the lease. */
static tl_status watch(tl_queue *queue, tl_transfer *transfer, tl_lease *lease, uint64_t tag)
{
    tl_agent *agent = queue->agent;
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    struct queue_entry *entry = malloc(sizeof *entry);
    if (!entry)
        return FAIL_NO_MEMORY("a queue entry");
    *entry = (struct queue_entry){.queue = queue, .tag = tag};
    struct queue_entry **entries = transfer ? &transfer->queue_entries : &lease->queue_entries;
    agent_lock(agent);
    queue->outstanding++;
    if (transfer ? transfer_has_ended(transfer) : lease_has_ended(lease))
        deliver(entry);
    else
        DL_APPEND(*entries, entry);
    agent_unlock(agent);
    return TL_OK;
}

tl_status tl_queue_watch(tl_queue *queue, tl_transfer *transfer, uint64_t tag)
{
    REQUIRE(queue && transfer);
    if (transfer->peer->agent != queue->agent || transfer->status == TL_ERR_INVALID)
        return FAIL(TL_ERR_INVALID, "a queue watches posted transfers of its own agent");
    return watch(queue, transfer, NULL, tag);
}

tl_status tl_queue_watch_lease(tl_queue *queue, tl_lease *lease, uint64_t tag)
{
    REQUIRE(queue && lease);
    if (lease->blocks->owner->agent != queue->agent)
        return FAIL(TL_ERR_INVALID, "a queue watches leases of its own agent");
    return watch(queue, NULL, lease, tag);
}

tl_status tl_queue_take(tl_queue *queue, uint64_t *tag)
{
    REQUIRE(queue && tag);
    if (!agent_is_ours(queue->agent))
        return agent_closed_error(queue->agent);
    agent_lock(queue->agent);
    struct queue_entry *entry = queue->ready;
    if (entry) {
        *tag = entry->tag;
        DL_DELETE(queue->ready, entry);
        if (!queue->ready)
            flag_set(queue->fd, false);
    }
    agent_unlock(queue->agent);
    tl_status status = entry ? TL_OK : TL_PENDING;
    free(entry);
    return status;
}

void tl_queue_release(tl_queue *queue)
{
    if (!queue || !agent_is_ours(queue->agent))
        return;
    tl_agent *agent = queue->agent;
    agent_lock(agent);
    struct queue_entry *entry, *next;
    DL_FOREACH_SAFE (queue->ready, entry, next)
        free(entry);
    fd_close(&queue->fd);
    queue->agent = NULL;
    if (!queue->outstanding)
        free(queue);
    agent_unlock(agent);
    agent_drop(agent);
}
