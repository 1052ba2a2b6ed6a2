#include "platform/bytes.h"
#include "platform/libraries.h"
#include "transport/libfabric/fabric.h"
#include "transport/memlock.h"

#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define POLLS_PER_UPKEEP 4096
#define STOP_TURNS 64

struct fabric_calls fabric;

/* What the provider pins for a worker's two endpoints. */
static const size_t pinned_for[] = {
    [TL_NIC_VERBS] = 24 * MIB, [TL_NIC_EFA] = 256 * MIB, [TL_NIC_TCP] = 0};
static atomic_size_t reserved;

static int get_info(const char *provider, uint64_t capabilities, struct fi_info **offers)
{
    struct fi_info *hints = fabric.fi_dupinfo(NULL);
    if (!hints)
        return -FI_ENOMEM;
    hints->caps = capabilities;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    /* Memory is registered beside the other calls. No provider holds a lock of theirs while it
     * pins pages. */
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
    hints->fabric_attr->prov_name = strdup(provider);
    /* From version 1.18 of the interface, EFA uses the NIC's own reads and writes unasked. */
    int result = hints->fabric_attr->prov_name
                     ? fabric.fi_getinfo(MIN(fabric.fi_version(), FI_VERSION(1, 18)), NULL, NULL, 0,
                                         hints, offers)
                     : -FI_ENOMEM;
    fabric.fi_freeinfo(hints);
    return result;
}

/* What the provider for that kind of NIC offers. Free the list with fi_freeinfo(). */
static tl_status provider_get_info(tl_nic_kind kind, struct fi_info **offers)
{
    static const char *const providers[] = {"verbs;ofi_rxm", "efa", "tcp"};
    uint64_t needed = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ |
                      FI_REMOTE_WRITE | FI_REMOTE_COMM;
    if (kind != TL_NIC_TCP && get_info(providers[kind], needed | FI_HMEM, offers) == 0)
        return TL_OK;
    int result = get_info(providers[kind], needed, offers);
    if (result)
        return FAIL(TL_ERR_UNSUPPORTED, "its provider '%s' offers nothing: %s", providers[kind],
                    fabric.fi_strerror(-result));
    return TL_OK;
}

/* EFA names its domains "DEVICE-rdm". */
static bool is_on(const struct fi_info *offer, const tl_nic *nic)
{
    size_t length = strlen(nic->name);
    const char *domain = offer->domain_attr->name;
    return !strncmp(domain, nic->name, length) &&
           !strcmp(domain + length, nic->kind == TL_NIC_EFA ? "-rdm" : "");
}

/* Both ends must come to the same family, and a link-local address means nothing elsewhere. */
static int address_rank(const struct fi_info *offer)
{
    const struct sockaddr_in6 *address = offer->src_addr;
    if (offer->addr_format == FI_SOCKADDR_IN6 && address)
        return IN6_IS_ADDR_LINKLOCAL(&address->sin6_addr) ? 0 : 2;
    return offer->addr_format == FI_SOCKADDR_IN ? 3 : 1;
}

static tl_status start(void *library)
{
#define BIND(name)                                   \
    if (!library_bind(library, #name, &fabric.name)) \
        return FAIL(TL_ERR_UNSUPPORTED, "%s has no %s", library_path(library), #name);
    FABRIC_CALLS(BIND)
    uint32_t version = fabric.fi_version();
    if (version < FI_VERSION(1, 17))
        return FAIL(TL_ERR_UNSUPPORTED, "%s is version %u.%u, and 1.17 is the oldest that will do",
                    library_path(library), FI_MAJOR(version), FI_MINOR(version));
    /* libfabric reads its variables in the first fi_getinfo(), which must come while they are
     * set. */
    struct fi_info *offers;
    if (provider_get_info(TL_NIC_TCP, &offers) == TL_OK)
        fabric.fi_freeinfo(offers);
    return TL_OK;
}

static tl_status choose_offer(const tl_nic *nic, struct fi_info **info)
{
    struct fi_info *offers;
    tl_status status = provider_get_info(nic->kind, &offers);
    if (status)
        return status;
    const struct fi_info *best = NULL;
    for (const struct fi_info *offer = offers; offer; offer = offer->next) {
        if (is_on(offer, nic) && (!best || address_rank(offer) > address_rank(best)))
            best = offer;
    }
    if (!best)
        status = FAIL(TL_ERR_UNSUPPORTED, "it does not offer %s%s", nic->name,
                      nic->kind == TL_NIC_EFA ? "" : ", which needs an IP address");
    else if (!(*info = fabric.fi_dupinfo(best)))
        status = FAIL_NO_MEMORY("libfabric");
    fabric.fi_freeinfo(offers);
    return status;
}

static tl_status open_domain(struct fabric_worker *worker)
{
    struct fi_eq_attr events = {.wait_obj = FI_WAIT_NONE};
    return check(fabric.fi_fabric(worker->info->fabric_attr, &worker->fabric, NULL), "fi_fabric")
               ?: check(fi_eq_open(worker->fabric, &events, &worker->event_queue, NULL), "fi_eq_open")
               ?: check(fi_domain(worker->fabric, worker->info, &worker->domain, NULL), "fi_domain");
}

static void worker_stop(void *argument)
{
    struct fabric_worker *worker = argument;
    for (int turn = 0; turn < STOP_TURNS; turn++)
        messages_poll(worker);
    endpoint_close(worker, &worker->target);
}

static void worker_close(void *argument)
{
    struct fabric_worker *worker = argument;
    endpoint_close(worker, &worker->target);
    messages_destroy(worker);
    endpoint_destroy(worker, &worker->target);
    endpoint_destroy(worker, &worker->initiator);
    close_object(worker->domain);
    close_object(worker->event_queue);
    close_object(worker->fabric);
    fabric.fi_freeinfo(worker->info);
    if (worker->epoll >= 0)
        close(worker->epoll);
    reserved -= pinned_for[worker->kind];
    free(worker);
}

/* A worker's address is the name of its target endpoint. */
static tl_status worker_open(const tl_nic *nic, const tl_rdma_events *events,
                             tl_rdma_traits *traits, void **result)
{
    uint32_t version = fabric.fi_version();
    if (nic->kind == TL_NIC_TCP && version < FI_VERSION(1, 18))
        return FAIL(TL_ERR_UNSUPPORTED, "its TCP provider is too old, and crashes on a cancel");
    struct fabric_worker *worker = calloc(1, sizeof *worker);
    tl_status status = worker ? memlock_reserve(&reserved, nic, pinned_for[nic->kind])
                              : FAIL_NO_MEMORY("libfabric");
    if (status) {
        free(worker);
        return status;
    }
    worker->events = *events;
    worker->kind = nic->kind;
    worker->name_size = MAX_NAME_SIZE;
    worker->epoll = epoll_create1(EPOLL_CLOEXEC);
    status = worker->epoll < 0 ? FAIL(TL_ERR_SYSTEM, "cannot create an epoll set: %m")
                               : choose_offer(nic, &worker->info);
    status = status ?: open_domain(worker) ?: endpoint_open(worker, &worker->target);
    status = status ?: check(fi_getname(&worker->target.handle->fid, traits->address.bytes,
                                        &worker->name_size), "fi_getname") ?: messages_start(worker);
    if (status) {
        worker_close(worker);
        return status;
    }
    snprintf(traits->version, sizeof traits->version, "%u.%u", FI_MAJOR(version),
             FI_MINOR(version));
    traits->address.size = worker->name_size;
    traits->fd = worker->epoll;
    /* EFA's provider gives every registration all the remote rights that the NIC has. On iWARP, the
     * destination of a read must allow remote writes. */
    traits->enforces_rights =
        nic->kind != TL_NIC_EFA && !strstr(worker->info->fabric_attr->name, "iWARP");
    *result = worker;
    return TL_OK;
}

/* EFA lets the NIC write local memory only for FI_RECV. Verbs must not get that right or FI_SEND,
 * to which RxM adds the remote rights that a rendezvous needs. */
static uint64_t access_for(const struct fabric_worker *worker, unsigned rights)
{
    uint64_t access = FI_WRITE | (rights & TL_RDMA_LOCAL_WRITE ? FI_READ : 0) |
                      (rights & TL_RDMA_REMOTE_READ ? FI_REMOTE_READ : 0) |
                      (rights & TL_RDMA_REMOTE_WRITE ? FI_REMOTE_WRITE : 0);
    if (worker->kind == TL_NIC_EFA)
        access |= FI_SEND | (access & (FI_READ | FI_REMOTE_WRITE) ? FI_RECV : 0);
    return access;
}

static tl_status register_memory(void *argument, const tl_rdma_memory *memory, tl_rdma_blob *key,
                                 void **result)
{
    static const enum fi_hmem_iface interfaces[] = {FI_HMEM_SYSTEM, FI_HMEM_CUDA, FI_HMEM_ROCR};
    struct fabric_worker *worker = argument;
    bool is_host = memory->place == TL_RDMA_HOST;
    if (!is_host && !(worker->info->caps & FI_HMEM))
        return FAIL(TL_ERR_UNSUPPORTED,
                    "this libfabric has no GPU support for %s; install one that has it, and load "
                    "the GPU's peer-memory driver, such as nvidia-peermem",
                    worker->info->domain_attr->name);
    /* A library that is newer than the headers may read fields past the end. */
    struct {
        struct fi_mr_attr known;
        uint64_t newer[8];
    } attributes = {0};
    struct iovec range = {(void *)(uintptr_t)memory->address, memory->size};
    attributes.known.mr_iov = &range;
    attributes.known.iov_count = 1;
    attributes.known.access = access_for(worker, memory->rights);
    attributes.known.requested_key = ++worker->last_key;
    attributes.known.iface = interfaces[memory->place];
    attributes.known.device.cuda = is_host ? 0 : memory->gpu;
    struct fid_mr *region;
    tl_status status =
        check(fi_mr_regattr(worker->domain, &attributes.known, 0, &region), "fi_mr_regattr");
    if (status)
        return status;
    uint8_t *next = key->bytes;
    write_u64(&next, worker->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? 0 : memory->address);
    write_u64(&next, fi_mr_key(region));
    key->size = KEY_SIZE;
    *result = region;
    return TL_OK;
}

static void deregister_memory(void *worker, void *region)
{
    (void)worker;
    close_object(region);
}

/* Events concern peers' operations, so they are only dropped, before they pile up. */
static void drain_events(struct fabric_worker *worker)
{
    for (ssize_t result = 1; result > 0;) {
        uint32_t event;
        struct fi_eq_err_entry entry = {0};
        result = fi_eq_read(worker->event_queue, &event, &entry, sizeof entry, 0);
        if (result == -FI_EAVAIL)
            result = fi_eq_readerr(worker->event_queue, &entry, 0);
    }
}

static bool worker_poll(void *argument)
{
    struct fabric_worker *worker = argument;
    bool has_moved = messages_poll(worker);
    bool is_upkeep_due = ++worker->polls % POLLS_PER_UPKEEP == 0;
    if (is_upkeep_due)
        drain_events(worker);
    return ((worker->rma.batches || is_upkeep_due) && rma_poll(worker)) || has_moved;
}

static tl_rdma_arm_result worker_arm(void *argument)
{
    struct fabric_worker *worker = argument;
    /* Polls pass over an idle initiator, whose descriptor signals when a connection ends. */
    if (!worker->rma.batches)
        rma_poll(worker);
    /* Nothing announces that a connection which held operations back has been made. */
    bool is_polled = worker->rma.unissued || worker->messages.blocked || worker->messages.unposted;
    const struct endpoint *endpoints[] = {&worker->target, &worker->initiator};
    for (size_t i = 0; i < COUNT_OF(endpoints); i++) {
        if (!endpoints[i]->handle)
            continue;
        struct fid *waited = &endpoints[i]->completions->fid;
        int result = endpoints[i]->fd < 0 ? -FI_ENOSYS : fi_trywait(worker->fabric, &waited, 1);
        if (result == -FI_EAGAIN)
            return TL_RDMA_BUSY;
        is_polled |= result != 0;
    }
    return is_polled ? TL_RDMA_POLLED : TL_RDMA_ARMED;
}

TL_PLUGIN_EXPORT const tl_rdma tl_libfabric_plugin = {
    .plugin = {sizeof(tl_rdma), tl_last_error},
    .library = "libfabric",
    .soname = "libfabric.so.1",
    /* libfabric has no call that sets these: fi_param_get() reads only the environment. MSG_RX_SIZE
     * keeps the receive queue at its usual size when it is shared. RxM pins 2,048 buffers of
     * BUFFER_SIZE for each endpoint. That size, like MAX_INJECT, bounds a packet. The last three
     * keep the shm and PSM providers from handling signals. */
    .environment =
        (const char *const[]){
            "FI_MR_CACHE_MAX_COUNT=0", "FI_MR_CACHE_MONITOR=disabled",
            "FI_MR_CUDA_CACHE_MONITOR_ENABLED=0", "FI_MR_ROCR_CACHE_MONITOR_ENABLED=0",
            "FI_OFI_RXM_MSG_RX_SIZE=128", "FI_OFI_RXM_BUFFER_SIZE=4096", "FI_TCP_MAX_INJECT=4096",
            "FI_EFA_ENABLE_SHM_TRANSFER=0", "IPATH_NO_BACKTRACE=1", "HFI_NO_BACKTRACE=1", NULL},
    /* No hint to fi_getinfo() turns on the shared receive queue either. Verbs peers send each other
     * credits as they connect, and libfabric frees a connection before it handles the messages
     * queued for it. If one end has a shared receive queue, neither sends. */
    .preferences = (const char *const[]){"FI_OFI_RXM_USE_SRX=1", NULL},
    .start = start,
    .open = worker_open,
    .stop = worker_stop,
    .close = worker_close,
    .register_memory = register_memory,
    .deregister_memory = deregister_memory,
    .connect = rma_connect,
    .disconnect = rma_disconnect,
    .post = rma_post,
    .open_channel = channel_open,
    .close_channel = channel_close,
    .send = channel_send,
    .poll = worker_poll,
    .arm = worker_arm,
};
