#include "platform/bytes.h"
#include "platform/containers.h"
#include "platform/util.h"
#include "transport/libfabric/fabric.h"

#include <rdma/fi_rma.h>

struct fabric_peer {
    struct fabric_worker *worker;
    size_t rail_count; /* the peer's */
    uint8_t *names;    /* of its rails, after the entries */
    size_t turn;
    size_t batches;
    bool has_failed;
    bool got_eagain;     /* within one call of issue_all() */
    fi_addr_t entries[]; /* for each pair of a local and a remote rail; inserted on first use */
};

struct key {
    uint64_t origin;
    size_t count;
    struct {
        size_t rail;
        uint64_t value;
    } on[RAILS_PER_REGION];
};

tl_status peer_connect(void *argument, const void *address, size_t size, void **result)
{
    struct fabric_worker *worker = argument;
    size_t rails = size / worker->name_size;
    if (!rails || rails > TL_MAX_NICS || size % worker->name_size)
        return FAIL(TL_ERR_UNREACHABLE, "its NICs have another kind of address than ours");
    size_t pairs = worker->rail_count * rails;
    struct fabric_peer *peer =
        calloc(1, sizeof *peer + pairs * sizeof *peer->entries + size + MAX_NAME_SIZE);
    if (!peer)
        return FAIL_NO_MEMORY("a link");
    *peer = (struct fabric_peer){worker, rails, (uint8_t *)&peer->entries[pairs]};
    memcpy(peer->names, address, size);
    for (size_t i = 0; i < pairs; i++)
        peer->entries[i] = FI_ADDR_NOTAVAIL;
    *result = peer;
    return TL_OK;
}

tl_status peer_import_key(void *peer, const void *bytes, size_t size, void **result)
{
    struct reader reader = {bytes, size};
    struct key key = {.origin = read_u64(&reader)};
    bool is_valid = reader.left;
    for (; reader.left && key.count < RAILS_PER_REGION; key.count++) {
        key.on[key.count].rail = read_u8(&reader);
        key.on[key.count].value = read_u64(&reader);
        is_valid &= key.on[key.count].rail < ((struct fabric_peer *)peer)->rail_count;
    }
    if (!is_valid || reader.left || reader.overrun)
        return FAIL(TL_ERR_PROTOCOL, "its key is malformed");
    if (!(*result = malloc(sizeof key)))
        return FAIL_NO_MEMORY("a key");
    memcpy(*result, &key, sizeof key);
    return TL_OK;
}

static void end_batch(struct fabric_worker *worker, tl_rdma_batch *batch, tl_status status)
{
    ((struct fabric_peer *)batch->own.endpoint)->batches--;
    worker->unissued -= batch->own.issued < batch->count;
    DL_DELETE2(worker->batches, batch, own.prev, own.next);
    batch->status = status;
}

/* Records the error, and issues no more of the batch's operations. */
static void fail_batch(struct fabric_worker *worker, tl_rdma_batch *batch, int error)
{
    batch->reason = batch->reason ?: fabric.fi_strerror(error);
    ((struct fabric_peer *)batch->own.endpoint)->has_failed = true;
    worker->unissued -= batch->own.issued < batch->count;
    batch->own.issued = batch->count;
}

static void end_if_over(struct fabric_worker *worker, tl_rdma_batch *batch)
{
    if (!batch->own.outstanding && batch->own.issued == batch->count)
        end_batch(worker, batch, batch->reason ? TL_ERR_DISCONNECTED : TL_OK);
}

static ssize_t issue_one(struct fabric_peer *peer, tl_rdma_batch *batch)
{
    const tl_rdma_operation *operation = &batch->operations[batch->own.issued];
    const struct registration *registration = operation->registration;
    const struct key *key = operation->key;
    size_t local = peer->turn % registration->count, remote = peer->turn % key->count;
    struct rail *rail = &peer->worker->rails[registration->on[local].rail];
    struct endpoint *initiator = &rail->endpoints[INITIATOR];
    if (!initiator->handle && rail_open_endpoint(rail, INITIATOR))
        return -FI_EOPBADSTATE;
    fi_addr_t *entry =
        &peer->entries[registration->on[local].rail * peer->rail_count + key->on[remote].rail];
    const uint8_t *name = peer->names + key->on[remote].rail * peer->worker->name_size;
    if (*entry == FI_ADDR_NOTAVAIL &&
        fi_av_insert(rail->address_vector, name, 1, entry, 0, NULL) != 1) {
        *entry = FI_ADDR_NOTAVAIL;
        return -FI_EADDRNOTAVAIL;
    }
    void *descriptor = fi_mr_desc(registration->on[local].region);
    struct fi_msg_rma message = {
        .msg_iov = &(struct iovec){(void *)(uintptr_t)operation->local, operation->size},
        .desc = &descriptor,
        .iov_count = 1,
        .addr = *entry,
        .rma_iov = &(struct fi_rma_iov){operation->remote - key->origin, operation->size,
                                        key->on[remote].value},
        .rma_iov_count = 1,
        .context = batch};
    return batch->is_write
               ? fi_writemsg(initiator->handle, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
               : fi_readmsg(initiator->handle, &message, FI_COMPLETION);
}

/* Issues the batch's operations until a send queue is full. False if none was issued. */
static bool issue(struct fabric_worker *worker, tl_rdma_batch *batch)
{
    struct fabric_peer *peer = batch->own.endpoint;
    size_t first = batch->own.issued;
    while (batch->own.issued < batch->count && !peer->got_eagain) {
        ssize_t result = issue_one(peer, batch);
        if (result == -FI_EAGAIN) {
            peer->got_eagain = true;
        } else if (result) {
            fail_batch(worker, batch, (int)-result);
        } else {
            peer->turn++;
            batch->own.outstanding++;
            worker->unissued -= ++batch->own.issued == batch->count;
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
    DL_FOREACH2 (worker->batches, batch, own.next)
        ((struct fabric_peer *)batch->own.endpoint)->got_eagain = false;
    DL_FOREACH_SAFE2 (worker->batches, batch, next, own.next)
        has_moved |= issue(worker, batch);
    return has_moved;
}

void peer_post(void *argument, tl_rdma_batch *batch)
{
    struct fabric_peer *peer = argument;
    batch->own.endpoint = peer;
    peer->batches++;
    peer->worker->unissued++;
    DL_APPEND2(peer->worker->batches, batch, own.prev, own.next);
    issue_all(peer->worker);
}

static void complete_one(struct fabric_worker *worker, tl_rdma_batch *batch, int error)
{
    if (error)
        fail_batch(worker, batch, error);
    batch->own.outstanding--;
    end_if_over(worker, batch);
}

/* Reading also drives the provider. Errors on a target endpoint are dropped: the initiator gets its
 * own. */
static bool read_completions(struct fabric_worker *worker, const struct rail *rail, unsigned role)
{
    struct fid_cq *queue = rail->endpoints[role].completions;
    struct fi_cq_entry entries[64];
    ssize_t count = queue ? fi_cq_read(queue, entries, COUNT_OF(entries)) : 0;
    for (ssize_t i = 0; i < count && role == INITIATOR; i++)
        complete_one(worker, entries[i].op_context, 0);
    if (count != -FI_EAVAIL)
        return count > 0;
    struct {
        struct fi_cq_err_entry known;
        uint64_t newer[4];
    } failure = {0};
    if (fi_cq_readerr(queue, &failure.known, 0) == 1 && role == INITIATOR &&
        failure.known.op_context)
        complete_one(worker, failure.known.op_context, failure.known.err ?: FI_EOTHER);
    return true;
}

bool worker_poll(void *argument)
{
    struct fabric_worker *worker = argument;
    bool has_moved = false;
    for (size_t i = 0; i < worker->rail_count * ENDPOINTS; i++)
        has_moved |= read_completions(worker, &worker->rails[i / ENDPOINTS], i % ENDPOINTS);
    return (worker->unissued && issue_all(worker)) || has_moved;
}

static void cancel_all(struct fabric_worker *worker)
{
    for (size_t i = 0; i < worker->rail_count; i++)
        rail_close_endpoint(&worker->rails[i], INITIATOR);
    while (worker->batches)
        end_batch(worker, worker->batches,
                  worker->batches->reason ? TL_ERR_DISCONNECTED : TL_ERR_CANCELLED);
}

void peer_disconnect(void *argument)
{
    struct fabric_peer *peer = argument;
    struct fabric_worker *worker = peer->worker;
    if (peer->batches || peer->has_failed)
        cancel_all(worker);
    for (size_t i = 0; i < worker->rail_count * peer->rail_count; i++) {
        if (peer->entries[i] != FI_ADDR_NOTAVAIL)
            fi_av_remove(worker->rails[i / peer->rail_count].address_vector, &peer->entries[i], 1,
                         0);
    }
    free(peer);
}
