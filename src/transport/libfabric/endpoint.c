#include "transport/libfabric/fabric.h"

#include <rdma/fi_endpoint.h>
#include <sys/epoll.h>

static tl_status open_completions(struct fabric_worker *worker, struct endpoint *endpoint)
{
    struct fi_cq_attr attributes = {
        .size = 8192, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    if (fi_cq_open(worker->domain, &attributes, &endpoint->completions, NULL)) {
        attributes.wait_obj = FI_WAIT_NONE;
        endpoint->completions = NULL;
        return check(fi_cq_open(worker->domain, &attributes, &endpoint->completions, NULL),
                     "fi_cq_open");
    }
    int fd;
    if (!fi_control(&endpoint->completions->fid, FI_GETWAIT, &fd) &&
        !epoll_ctl(worker->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}))
        endpoint->fd = fd;
    return TL_OK;
}

static tl_status open_address_vector(struct fabric_worker *worker, struct endpoint *endpoint)
{
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    return endpoint->address_vector
               ? TL_OK
               : check(fi_av_open(worker->domain, &table, &endpoint->address_vector, NULL),
                       "fi_av_open");
}

tl_status endpoint_open(struct fabric_worker *worker, struct endpoint *endpoint)
{
    struct fid_ep *handle;
    endpoint->fd = -1;
    tl_status status =
        open_address_vector(worker, endpoint)
            ?: open_completions(worker, endpoint)
            ?: check(fi_endpoint(worker->domain, worker->info, &handle, NULL), "fi_endpoint");
    if (!status) {
        /* Without an event queue, EFA aborts the process on an error that belongs to no operation
         * of ours, such as a peer's emulated write with a revoked key. */
        int result = fi_ep_bind(handle, &endpoint->address_vector->fid, 0)
                         ?: fi_ep_bind(handle, &endpoint->completions->fid, FI_TRANSMIT | FI_RECV)
                         ?: fi_ep_bind(handle, &worker->event_queue->fid, 0);
        status = check(result, "fi_ep_bind") ?: check(fi_enable(handle), "fi_enable");
        /* Reading its queue would drive an endpoint that was never enabled, and crash RxM. */
        if (status)
            close_object(handle);
        else
            endpoint->handle = handle;
    }
    if (status)
        endpoint_close(worker, endpoint);
    return status;
}

void endpoint_close(struct fabric_worker *worker, struct endpoint *endpoint)
{
    if (endpoint->completions && endpoint->fd >= 0)
        epoll_ctl(worker->epoll, EPOLL_CTL_DEL, endpoint->fd, NULL);
    /* On a NIC without shared receive queues, credits may be queued; see `preferences`. */
    if (endpoint->handle && endpoint->completions)
        fi_cq_read(endpoint->completions, NULL, 0);
    close_object(endpoint->handle);
    close_object(endpoint->completions);
    endpoint->handle = NULL;
    endpoint->completions = NULL;
}

void endpoint_destroy(struct fabric_worker *worker, struct endpoint *endpoint)
{
    endpoint_close(worker, endpoint);
    HASH_DESTROY_ALL(hh, endpoint->destinations, free);
    close_object(endpoint->address_vector);
}

int endpoint_read_error(const struct endpoint *endpoint, void **context)
{
    /* A library that is newer than the headers may write fields past the end. */
    struct {
        struct fi_cq_err_entry known;
        uint64_t newer[4];
    } failure = {0};
    ssize_t count = fi_cq_readerr(endpoint->completions, &failure.known, 0);
    *context = failure.known.op_context;
    return count == 1 ? failure.known.err ?: FI_EOTHER : 0;
}

static tl_status insert(struct endpoint *endpoint, const void *name, size_t size,
                        struct destination **result)
{
    struct destination *destination = calloc(1, sizeof *destination);
    if (!destination)
        return FAIL_NO_MEMORY("an address");
    memcpy(destination->name, name, size);
    HASH_ADD(hh, endpoint->destinations, name, size, destination);
    if (!HASH_ADDED(destination, hh)) {
        free(destination);
        return FAIL_NO_MEMORY("an address");
    }
    if (fi_av_insert(endpoint->address_vector, destination->name, 1, &destination->address, 0,
                     NULL) != 1) {
        HASH_DEL(endpoint->destinations, destination);
        free(destination);
        return FAIL(TL_ERR_UNREACHABLE, "libfabric refuses the address of the peer's NIC");
    }
    *result = destination;
    return TL_OK;
}

tl_status destination_get(struct fabric_worker *worker, struct endpoint *endpoint,
                          const void *address, size_t size, struct destination **result)
{
    if (size != worker->name_size)
        return FAIL(TL_ERR_UNREACHABLE, "the peer's NIC has another kind of address than %s",
                    worker->info->domain_attr->name);
    HASH_FIND(hh, endpoint->destinations, address, size, *result);
    tl_status status =
        *result ? TL_OK
                : open_address_vector(worker, endpoint) ?: insert(endpoint, address, size, result);
    if (!status)
        (*result)->users++;
    return status;
}

void destination_remove(struct endpoint *endpoint, struct destination *destination)
{
    if (destination->address == FI_ADDR_NOTAVAIL)
        return;
    fi_av_remove(endpoint->address_vector, &destination->address, 1, 0);
    destination->address = FI_ADDR_NOTAVAIL;
    HASH_DEL(endpoint->destinations, destination);
}

void destination_put(struct destination *destination)
{
    if (!--destination->users && destination->address == FI_ADDR_NOTAVAIL)
        free(destination);
}
