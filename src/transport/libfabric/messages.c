/* Messages, which the target endpoint sends and receives.
 *
 * Every packet is injected, and a message that is longer than a packet goes in fragments. So there
 * are no send buffers for a frozen receiver to hold, and no rendezvous in which a frozen sender
 * holds a receive buffer.
 */
#include "platform/bytes.h"
#include "transport/libfabric/fabric.h"

#include <rdma/fi_endpoint.h>
#include <sys/random.h>

#define FRAGMENT_HEADER 16    /* the message's id, its size, and the fragment's offset */
#define MAX_PARTIALS 1024     /* beyond these, the oldest is taken to be a dead sender's */
#define MAX_DESTINATIONS 1024 /* beyond these, unused ones are removed */
#define RETRY_INTERVAL MILLISECOND
#define LONGEST_RETRY_INTERVAL (20 * MILLISECOND) /* while the channel is open */
#define LINGER (30 * SECOND) /* how long a closed channel waits for its peer to take a packet */

struct queued {
    struct queued *prev, *next;
    uint8_t *bytes;
    size_t size, sent;
    uint64_t id;
};

struct channel {
    struct channel *prev, *next; /* among the blocked ones */
    struct fabric_worker *worker;
    struct destination *destination;
    struct queued *queue;
    int64_t moved_at, tried_at;
    int error;
    bool is_closed;
};

/* An empty message, whose completion tells whether a connection has failed. */
struct probe {
    struct probe *next;
    struct destination *destination;
};

/* A message of which some fragments have arrived. */
struct partial {
    UT_hash_handle hh;
    uint64_t id;
    size_t size, arrived;
    uint8_t bytes[];
};

static void post_receives(struct fabric_worker *worker)
{
    for (uint32_t *unposted = &worker->messages.unposted; *unposted; *unposted &= *unposted - 1) {
        void *buffer = worker->messages.buffers[__builtin_ctz(*unposted)];
        if (fi_recv(worker->target.handle, buffer, MAX_PACKET_SIZE,
                    fi_mr_desc(worker->messages.region), FI_ADDR_UNSPEC, buffer))
            return;
    }
}

tl_status messages_start(struct fabric_worker *worker)
{
    size_t size = RECEIVE_BUFFERS * MAX_PACKET_SIZE;
    worker->messages.packet_size = MIN(worker->info->tx_attr->inject_size, MAX_PACKET_SIZE);
    if (worker->messages.packet_size <= FRAGMENT_HEADER)
        return FAIL(TL_ERR_UNSUPPORTED, "its provider injects only %zu bytes",
                    worker->messages.packet_size);
    if (getrandom(&worker->messages.last_id, sizeof(uint64_t), 0) < 0)
        return FAIL(TL_ERR_SYSTEM, "getrandom: %m");
    if (!(worker->messages.buffers = aligned_alloc(4 * KIB, size)))
        return FAIL_NO_MEMORY("receive buffers");
    int result = fi_mr_reg(worker->domain, worker->messages.buffers, size, FI_RECV, 0,
                           ++worker->last_key, 0, &worker->messages.region, NULL);
    if (result)
        return FAIL(TL_ERR_UNSUPPORTED, "cannot register receive buffers: %s; check `ulimit -l`",
                    fabric.fi_strerror(-result));
    worker->messages.unposted = UINT32_MAX >> (32 - RECEIVE_BUFFERS);
    post_receives(worker);
    return TL_OK;
}

/* Sending */

tl_status channel_open(void *argument, const void *address, size_t size, void **result)
{
    struct fabric_worker *worker = argument;
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return FAIL_NO_MEMORY("a channel");
    channel->worker = worker;
    tl_status status =
        destination_get(worker, &worker->target, address, size, &channel->destination);
    if (status)
        free(channel);
    else
        *result = channel;
    return status;
}

static void dequeue(struct channel *channel)
{
    struct queued *first = channel->queue;
    DL_DELETE(channel->queue, first);
    free(first->bytes);
    free(first);
    if (!channel->queue)
        DL_DELETE(channel->worker->messages.blocked, channel);
}

/* Removing a destination closes a connection that may still carry messages, either way. So an
 * unused one stays until there are many. */
static void free_channel(struct channel *channel)
{
    struct endpoint *target = &channel->worker->target;
    while (channel->queue)
        dequeue(channel);
    struct destination *oldest =
        HASH_COUNT(target->destinations) > MAX_DESTINATIONS ? target->destinations : NULL;
    while (oldest && oldest->users)
        oldest = oldest->hh.next;
    if (oldest) {
        destination_remove(target, oldest);
        free(oldest);
    }
    destination_put(channel->destination);
    free(channel);
}

/* RxM reports no error of an injected packet, and keeps a failed connection until its address is
 * removed. A channel also counts as broken when its peer is only slow, so a probe decides. */
static void send_probe(struct fabric_worker *worker, struct destination *destination)
{
    struct probe *probe = destination->address == FI_ADDR_NOTAVAIL ? NULL : malloc(sizeof *probe);
    struct fi_msg empty = {.addr = destination->address, .context = probe};
    if (!probe || fi_sendmsg(worker->target.handle, &empty, FI_COMPLETION | FI_TRANSMIT_COMPLETE)) {
        free(probe);
        return;
    }
    probe->destination = destination;
    destination->users++;
    LL_PREPEND(worker->messages.probes, probe);
}

/* Ignores the context of anything but a probe. */
static void end_probe(struct fabric_worker *worker, const void *context, bool has_failed)
{
    struct probe *probe = worker->messages.probes;
    while (probe && probe != context)
        probe = probe->next;
    if (!probe)
        return;
    if (has_failed)
        destination_remove(&worker->target, probe->destination);
    destination_put(probe->destination);
    LL_DELETE(worker->messages.probes, probe);
    free(probe);
}

void channel_close(void *argument, bool is_broken)
{
    struct channel *channel = argument;
    channel->is_closed = true;
    if (is_broken || channel->error)
        send_probe(channel->worker, channel->destination);
    if (is_broken || !channel->queue)
        free_channel(channel);
}

/* Injects what is left of the message, until the provider refuses a packet. Remote CQ data marks a
 * fragment, so a short message needs no header. */
static ssize_t inject(const struct channel *channel, struct queued *message)
{
    struct fid_ep *handle = channel->worker->target.handle;
    size_t packet_size = channel->worker->messages.packet_size;
    if (channel->destination->address == FI_ADDR_NOTAVAIL)
        return -FI_ECONNRESET;
    if (message->size <= packet_size)
        return fi_inject(handle, message->bytes, message->size, channel->destination->address);
    while (message->sent < message->size) {
        uint8_t packet[MAX_PACKET_SIZE], *next = packet;
        size_t size = MIN(message->size - message->sent, packet_size - FRAGMENT_HEADER);
        write_u64(&next, message->id);
        write_u32(&next, message->size);
        write_u32(&next, message->sent);
        write_bytes(&next, message->bytes + message->sent, size);
        ssize_t result =
            fi_injectdata(handle, packet, FRAGMENT_HEADER + size, 0, channel->destination->address);
        if (result)
            return result;
        message->sent += size;
    }
    return 0;
}

static bool enqueue(struct channel *channel, const struct queued *message)
{
    struct queued *copy = malloc(sizeof *copy);
    if (!copy)
        return false;
    *copy = *message;
    if (!channel->queue) {
        channel->moved_at = clock_now();
        DL_APPEND(channel->worker->messages.blocked, channel);
    }
    DL_APPEND(channel->queue, copy);
    return true;
}

tl_status channel_send(void *argument, void *bytes, size_t size)
{
    struct channel *channel = argument;
    struct queued message = {
        .bytes = bytes, .size = size, .id = ++channel->worker->messages.last_id};
    if (!channel->error) {
        ssize_t result = channel->queue ? -FI_EAGAIN : inject(channel, &message);
        if (result == -FI_EAGAIN && enqueue(channel, &message))
            return TL_OK;
        channel->error = result == -FI_EAGAIN ? FI_ENOMEM : (int)-result;
    }
    free(bytes);
    return channel->error ? FAIL(TL_ERR_DISCONNECTED, "cannot send a message: %s",
                                 fabric.fi_strerror(channel->error))
                          : TL_OK;
}

/* Sends from a blocked channel's queue. Each try at a dead peer dials it again, so a channel that
 * has been stuck for a while is tried ever less often. */
static bool retry(struct channel *channel, int64_t now)
{
    int64_t stuck = now - channel->moved_at, interval = MAX(stuck / 16, RETRY_INTERVAL);
    if (!channel->is_closed)
        interval = MIN(interval, LONGEST_RETRY_INTERVAL);
    if (stuck > RETRY_INTERVAL && now - channel->tried_at < interval)
        return false;
    channel->tried_at = now;
    bool has_moved = false;
    while (channel->queue) {
        size_t sent = channel->queue->sent;
        ssize_t result = channel->error ? 0 : inject(channel, channel->queue);
        has_moved |= result != -FI_EAGAIN || channel->queue->sent != sent;
        if (result == -FI_EAGAIN)
            break;
        channel->error = channel->error ?: (int)-result;
        dequeue(channel);
    }
    if (has_moved)
        channel->moved_at = now;
    if (channel->is_closed && (!channel->queue || now - channel->moved_at > LINGER))
        free_channel(channel);
    return has_moved;
}

/* Receiving */

static void drop_partial(struct fabric_worker *worker, struct partial *partial)
{
    HASH_DEL(worker->messages.partials, partial);
    free(partial);
}

static struct partial *find_partial(struct fabric_worker *worker, uint64_t id, size_t size)
{
    struct partial *partial;
    HASH_FIND(hh, worker->messages.partials, &id, sizeof id, partial);
    if (partial)
        return partial->size == size ? partial : NULL;
    if (!(partial = calloc(1, sizeof *partial + size)))
        return NULL;
    partial->id = id;
    partial->size = size;
    HASH_ADD(hh, worker->messages.partials, id, sizeof id, partial);
    if (HASH_ADDED(partial, hh))
        return partial;
    free(partial);
    return NULL;
}

static void receive_fragment(struct fabric_worker *worker, struct reader packet)
{
    uint64_t id = read_u64(&packet);
    size_t size = read_u32(&packet), offset = read_u32(&packet);
    if (!packet.left || size > TL_MAX_RDMA_MESSAGE || offset + packet.left > size)
        return;
    struct partial *partial = find_partial(worker, id, size);
    if (!partial)
        return;
    memcpy(partial->bytes + offset, packet.next, packet.left);
    if ((partial->arrived += packet.left) >= size) {
        worker->events.received(worker->events.owner, partial->bytes, size);
        drop_partial(worker, partial);
    } else if (HASH_COUNT(worker->messages.partials) > MAX_PARTIALS) {
        drop_partial(worker, worker->messages.partials);
    }
}

/* Notes that a receive buffer is free. False for the context of anything else. */
static bool take_back(struct fabric_worker *worker, const void *context)
{
    size_t index = ((uintptr_t)context - (uintptr_t)worker->messages.buffers) / MAX_PACKET_SIZE;
    if (index < RECEIVE_BUFFERS)
        worker->messages.unposted |= 1U << index;
    return index < RECEIVE_BUFFERS;
}

/* Reading also drives the provider, which serves peers. A peer whose read or write has failed gets
 * an error of its own. */
static bool receive(struct fabric_worker *worker)
{
    struct fi_cq_msg_entry entries[RECEIVE_BUFFERS];
    ssize_t count = fi_cq_read(worker->target.completions, entries, COUNT_OF(entries));
    for (const struct fi_cq_msg_entry *entry = entries; entry - entries < count; entry++) {
        if (!take_back(worker, entry->op_context))
            end_probe(worker, entry->op_context, false);
        else if (entry->flags & FI_REMOTE_CQ_DATA)
            receive_fragment(worker, (struct reader){entry->op_context, entry->len});
        else if (entry->len)
            worker->events.received(worker->events.owner, entry->op_context, entry->len);
    }
    void *context;
    if (count == -FI_EAVAIL && endpoint_read_error(&worker->target, &context) &&
        !take_back(worker, context))
        end_probe(worker, context, true);
    post_receives(worker);
    return count > 0 || count == -FI_EAVAIL;
}

bool messages_poll(struct fabric_worker *worker)
{
    if (!worker->target.handle)
        return false;
    bool has_moved = receive(worker);
    int64_t now = worker->messages.blocked ? clock_now() : 0;
    struct channel *channel, *next;
    DL_FOREACH_SAFE (worker->messages.blocked, channel, next)
        has_moved |= retry(channel, now);
    return has_moved;
}

void messages_destroy(struct fabric_worker *worker)
{
    struct channel *channel, *next;
    DL_FOREACH_SAFE (worker->messages.blocked, channel, next)
        free_channel(channel);
    while (worker->messages.probes)
        end_probe(worker, worker->messages.probes, false);
    HASH_DESTROY_ALL(hh, worker->messages.partials, free);
    close_object(worker->messages.region);
    free(worker->messages.buffers);
}
