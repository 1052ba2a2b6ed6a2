/* Reads and writes, which all go through the initiator endpoint. */
#include "platform/bytes.h"
#include "transport/libfabric/fabric.h"

#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>

#define WRITES_PER_DOORBELL 16
#define EFA_EMULATED_WRITE (FI_OPT_EFA_RNR_RETRY + 2) /* its name is in the headers from 1.18 */

/* What the table calls an endpoint. */
struct fabric_peer {
    struct fabric_worker *worker;
    struct destination *destination;
    size_t batches;
    bool has_failed, has_answered;
    bool is_blocked; /* by FI_EAGAIN, until the next poll */
};

tl_status rma_connect(void *argument, const void *address, size_t size, void **result)
{
    struct fabric_worker *worker = argument;
    struct fabric_peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return FAIL_NO_MEMORY("an endpoint");
    peer->worker = worker;
    tl_status status =
        destination_get(worker, &worker->initiator, address, size, &peer->destination);
    if (status)
        free(peer);
    else
        *result = peer;
    return status;
}

static void stop_issuing(struct fabric_worker *worker, tl_rdma_batch *batch)
{
    worker->rma.unissued -= batch->own.issued < batch->count;
    batch->own.issued = batch->count;
}

static void end_batch(struct fabric_worker *worker, tl_rdma_batch *batch, tl_status unless_failed)
{
    ((struct fabric_peer *)batch->own.endpoint)->batches--;
    stop_issuing(worker, batch);
    DL_DELETE2(worker->rma.batches, batch, own.prev, own.next);
    batch->status = batch->reason ? TL_ERR_DISCONNECTED : unless_failed;
    worker->events.ended(worker->events.owner, batch);
}

static void fail_batch(struct fabric_worker *worker, tl_rdma_batch *batch, int error)
{
    batch->reason = batch->reason ?: fabric.fi_strerror(error);
    ((struct fabric_peer *)batch->own.endpoint)->has_failed = true;
    stop_issuing(worker, batch);
}

static void end_if_over(struct fabric_worker *worker, tl_rdma_batch *batch)
{
    if (!batch->own.outstanding && batch->own.issued == batch->count)
        end_batch(worker, batch, TL_OK);
}

/* Only EFA heeds FI_MORE, and it rings no doorbell when the next write is refused. So the flag is
 * for writes that the NIC does itself, one work request each, while the send queue has room. */
static tl_status open_initiator(struct fabric_worker *worker)
{
    tl_status status = endpoint_open(worker, &worker->initiator);
    bool is_emulated;
    size_t size = sizeof is_emulated;
    if (!status && worker->kind == TL_NIC_EFA &&
        !fi_getopt(&worker->initiator.handle->fid, FI_OPT_ENDPOINT, EFA_EMULATED_WRITE,
                   &is_emulated, &size) &&
        !is_emulated)
        worker->rma.more_limit = worker->info->tx_attr->size / 4;
    return status;
}

static bool is_followed(const struct fabric_peer *peer, const tl_rdma_batch *batch)
{
    size_t next = batch->own.issued + 1;
    return peer->worker->rma.outstanding < peer->worker->rma.more_limit && peer->has_answered &&
           next < batch->count && next % WRITES_PER_DOORBELL &&
           batch->operations[next].key_size == KEY_SIZE;
}

static ssize_t issue_one(struct fabric_peer *peer, tl_rdma_batch *batch)
{
    const tl_rdma_operation *operation = &batch->operations[batch->own.issued];
    struct endpoint *initiator = &peer->worker->initiator;
    if (operation->key_size != KEY_SIZE)
        return -FI_EKEYREJECTED;
    if (!initiator->handle && open_initiator(peer->worker))
        return -FI_EOPBADSTATE;
    struct reader key = {operation->key, KEY_SIZE};
    struct fi_rma_iov remote = {operation->remote - read_u64(&key), operation->size};
    remote.key = read_u64(&key);
    void *descriptor = fi_mr_desc(operation->registration);
    struct fi_msg_rma message = {
        .msg_iov = &(struct iovec){(void *)(uintptr_t)operation->local, operation->size},
        .desc = &descriptor,
        .iov_count = 1,
        .addr = peer->destination->address,
        .rma_iov = &remote,
        .rma_iov_count = 1,
        .context = batch};
    if (!batch->is_write)
        return fi_readmsg(initiator->handle, &message, FI_COMPLETION);
    return fi_writemsg(initiator->handle, &message,
                       FI_COMPLETION | FI_DELIVERY_COMPLETE |
                           (is_followed(peer, batch) ? FI_MORE : 0));
}

/* Issues the batch's operations until a send queue is full. False if none was issued. */
static bool issue(struct fabric_worker *worker, tl_rdma_batch *batch)
{
    struct fabric_peer *peer = batch->own.endpoint;
    size_t first = batch->own.issued;
    while (batch->own.issued < batch->count && !peer->is_blocked) {
        ssize_t result = issue_one(peer, batch);
        if (result == -FI_EAGAIN) {
            peer->is_blocked = true;
        } else if (result) {
            fail_batch(worker, batch, (int)-result);
        } else {
            worker->rma.outstanding++;
            batch->own.outstanding++;
            worker->rma.unissued -= ++batch->own.issued == batch->count;
        }
    }
    bool has_moved = batch->own.issued != first;
    end_if_over(worker, batch);
    return has_moved;
}

static bool issue_all(struct fabric_worker *worker)
{
    bool has_moved = false;
    tl_rdma_batch *batch, *next;
    DL_FOREACH2 (worker->rma.batches, batch, own.next)
        ((struct fabric_peer *)batch->own.endpoint)->is_blocked = false;
    DL_FOREACH_SAFE2 (worker->rma.batches, batch, next, own.next)
        has_moved |= issue(worker, batch);
    return has_moved;
}

void rma_post(void *argument, tl_rdma_batch *batch)
{
    struct fabric_peer *peer = argument;
    struct fabric_worker *worker = peer->worker;
    batch->own.endpoint = peer;
    batch->reason = NULL;
    peer->batches++;
    worker->rma.unissued++;
    DL_APPEND2(worker->rma.batches, batch, own.prev, own.next);
    issue(worker, batch);
}

static void complete_one(struct fabric_worker *worker, tl_rdma_batch *batch, int error)
{
    if (error)
        fail_batch(worker, batch, error);
    else
        ((struct fabric_peer *)batch->own.endpoint)->has_answered = true;
    worker->rma.outstanding--;
    batch->own.outstanding--;
    end_if_over(worker, batch);
}

bool rma_poll(struct fabric_worker *worker)
{
    if (!worker->initiator.handle)
        return false;
    struct fi_cq_msg_entry entries[64];
    ssize_t count = fi_cq_read(worker->initiator.completions, entries, COUNT_OF(entries));
    for (ssize_t i = 0; i < count; i++)
        complete_one(worker, entries[i].op_context, 0);
    if (count == -FI_EAVAIL) {
        void *batch;
        int error = endpoint_read_error(&worker->initiator, &batch);
        if (error && batch)
            complete_one(worker, batch, error);
    }
    return (worker->rma.unissued && issue_all(worker)) || count > 0 || count == -FI_EAVAIL;
}

static void cancel_all(struct fabric_worker *worker)
{
    endpoint_close(worker, &worker->initiator);
    worker->rma.outstanding = 0;
    while (worker->rma.batches) {
        struct fabric_peer *peer = worker->rma.batches->own.endpoint;
        peer->is_blocked = peer->has_answered = false;
        end_batch(worker, worker->rma.batches, TL_ERR_CANCELLED);
    }
}

void rma_disconnect(void *argument)
{
    struct fabric_peer *peer = argument;
    if (peer->batches || peer->has_failed)
        cancel_all(peer->worker);
    if (peer->destination->users == 1)
        destination_remove(&peer->worker->initiator, peer->destination);
    destination_put(peer->destination);
    free(peer);
}
