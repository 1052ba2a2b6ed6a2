/* Completion queues. A ticket is allocated when watching starts, so ending a transfer cannot fail.
 * A released queue lasts until its last ticket has come in. */
#include "core/transfer.h"
#include "platform/fd.h"

struct ticket {
    struct ticket *prev, *next;
    tl_queue *queue;
    uint64_t tag;
};

struct tl_queue {
    tl_agent *agent; /* NULL once released */
    int fd;
    struct ticket *ready;
    size_t outstanding;
};

static void redeem(struct ticket *ticket)
{
    tl_queue *queue = ticket->queue;
    queue->outstanding--;
    if (queue->agent) {
        if (!queue->ready)
            flag_set(queue->fd, true);
        DL_APPEND(queue->ready, ticket);
        return;
    }
    free(ticket);
    if (!queue->outstanding)
        free(queue);
}

void tickets_redeem(struct ticket *tickets)
{
    struct ticket *ticket, *next;
    DL_FOREACH_SAFE (tickets, ticket, next)
        redeem(ticket);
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

tl_status tl_queue_watch(tl_queue *queue, tl_transfer *transfer, uint64_t tag)
{
    REQUIRE(queue && transfer);
    tl_agent *agent = queue->agent;
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    if (transfer->peer->agent != agent || transfer->status == TL_ERR_INVALID)
        return FAIL(TL_ERR_INVALID, "a queue watches posted transfers of its own agent");
    struct ticket *ticket = malloc(sizeof *ticket);
    if (!ticket)
        return FAIL_NO_MEMORY("a queue entry");
    *ticket = (struct ticket){.queue = queue, .tag = tag};
    agent_lock(agent);
    queue->outstanding++;
    if (transfer_has_ended(transfer))
        redeem(ticket);
    else
        DL_APPEND(transfer->tickets, ticket);
    agent_unlock(agent);
    return TL_OK;
}

tl_status tl_queue_take(tl_queue *queue, uint64_t *tag)
{
    REQUIRE(queue && tag);
    if (!agent_is_ours(queue->agent))
        return agent_closed_error(queue->agent);
    agent_lock(queue->agent);
    struct ticket *ticket = queue->ready;
    if (ticket) {
        *tag = ticket->tag;
        DL_DELETE(queue->ready, ticket);
        if (!queue->ready)
            flag_set(queue->fd, false);
    }
    agent_unlock(queue->agent);
    tl_status status = ticket ? TL_OK : TL_PENDING;
    free(ticket);
    return status;
}

void tl_queue_release(tl_queue *queue)
{
    if (!queue || !agent_is_ours(queue->agent))
        return;
    tl_agent *agent = queue->agent;
    agent_lock(agent);
    struct ticket *ticket, *next;
    DL_FOREACH_SAFE (queue->ready, ticket, next)
        free(ticket);
    fd_close(&queue->fd);
    queue->agent = NULL;
    if (!queue->outstanding)
        free(queue);
    agent_unlock(agent);
    agent_drop(agent);
}
