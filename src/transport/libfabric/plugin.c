#include "platform/bytes.h"
#include "platform/libraries.h"
#include "transport/libfabric/fabric.h"

#include <rdma/fi_cm.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

struct fabric_calls fabric;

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

static void worker_stop(void *argument)
{
    struct fabric_worker *worker = argument;
    for (size_t i = 0; i < worker->rail_count; i++)
        rail_close_endpoint(&worker->rails[i], TARGET);
}

static void worker_close(void *argument)
{
    struct fabric_worker *worker = argument;
    for (size_t i = 0; i < worker->rail_count; i++)
        rail_close(&worker->rails[i]);
    if (worker->epoll >= 0)
        close(worker->epoll);
    free(worker);
}

/* A worker's address is the names of its target endpoints, concatenated. */
static tl_status add_rail(struct fabric_worker *worker, const struct fi_info *offers,
                          const tl_nic *nic, tl_rdma_blob *address)
{
    struct rail *rail = &worker->rails[worker->rail_count++];
    size_t size = MAX_NAME_SIZE;
    tl_status status = rail_open(rail, offers, nic, worker->epoll)
                           ?: check(fi_getname(&rail->endpoints[TARGET].handle->fid,
                                               address->bytes + address->size, &size),
                                    "fi_getname");
    if (status)
        return status;
    if (worker->name_size && size != worker->name_size)
        return FAIL(TL_ERR_UNSUPPORTED,
                    "%s has another kind of address than the other NICs; choose NICs that are "
                    "alike with `rdma_devices` (TOWLINE_RDMA_DEVICES)",
                    nic->name);
    address->size += worker->name_size = size;
    return TL_OK;
}

static tl_status worker_open(const tl_nic *nics, size_t count, tl_rdma_traits *traits,
                             void **result)
{
    uint32_t version = fabric.fi_version();
    if (nics->kind == TL_NIC_TCP && version < FI_VERSION(1, 18))
        return FAIL(TL_ERR_UNSUPPORTED, "its TCP provider is too old, and crashes on a cancel");
    struct fabric_worker *worker = calloc(1, sizeof *worker);
    if (!worker)
        return FAIL_NO_MEMORY("libfabric");
    snprintf(traits->version, sizeof traits->version, "%u.%u", FI_MAJOR(version),
             FI_MINOR(version));
    traits->address.size = 0;
    traits->fd = worker->epoll = epoll_create1(EPOLL_CLOEXEC);
    struct fi_info *offers = NULL;
    tl_status status = worker->epoll < 0 ? FAIL(TL_ERR_SYSTEM, "cannot create an epoll set: %m")
                                         : provider_get_info(nics->kind, &offers);
    for (size_t i = 0; i < count && !status; i++)
        status = add_rail(worker, offers, &nics[i], &traits->address);
    fabric.fi_freeinfo(offers);
    if (status)
        worker_close(worker);
    else
        *result = worker;
    return status;
}

static void deregister_memory(void *worker, void *argument)
{
    (void)worker;
    struct registration *registration = argument;
    for (size_t i = 0; i < registration->count; i++)
        fi_close(&registration->on[i].region->fid);
    free(registration);
}

static tl_status register_on_rail(struct rail *rail, const tl_rdma_memory *memory, uint64_t key,
                                  struct fid_mr **region)
{
    static const enum fi_hmem_iface interfaces[] = {FI_HMEM_SYSTEM, FI_HMEM_CUDA, FI_HMEM_ROCR};
    if (memory->place != TL_RDMA_HOST && !(rail->info->caps & FI_HMEM))
        return FAIL(TL_ERR_UNSUPPORTED,
                    "this libfabric has no GPU support for %s; install one that has it",
                    rail->info->domain_attr->name);
    /* A library that is newer than the headers may read fields past the end. */
    struct {
        struct fi_mr_attr known;
        uint64_t newer[8];
    } attributes = {0};
    struct iovec range = {(void *)(uintptr_t)memory->address, memory->size};
    attributes.known.mr_iov = &range;
    attributes.known.iov_count = 1;
    attributes.known.access =
        FI_WRITE | FI_REMOTE_READ | (memory->is_read_only ? 0 : FI_READ | FI_REMOTE_WRITE);
    attributes.known.requested_key = key;
    attributes.known.iface = interfaces[memory->place];
    attributes.known.device.cuda = memory->place == TL_RDMA_HOST ? 0 : memory->gpu;
    return check(fi_mr_regattr(rail->domain, &attributes.known, 0, region), "fi_mr_regattr");
}

/* A key is what to subtract from an address, then a rail's number and its key for each rail. */
static tl_status register_memory(void *argument, const tl_rdma_memory *memory, tl_rdma_blob *key,
                                 void **result)
{
    struct fabric_worker *worker = argument;
    struct registration *registration = calloc(1, sizeof *registration);
    if (!registration)
        return FAIL_NO_MEMORY("a registration");
    uint8_t *next = key->bytes;
    bool takes_addresses = worker->rails->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    write_u64(&next, takes_addresses ? 0 : memory->address);
    /* Where more rails are equally near than a registration takes, each registration begins at the
     * next rail. */
    uint64_t number = ++worker->last_key;
    for (size_t i = 0; i < worker->rail_count && registration->count < RAILS_PER_REGION; i++) {
        size_t rail = (number + i) % worker->rail_count;
        if (!(memory->nearest >> rail & 1))
            continue;
        tl_status status = register_on_rail(&worker->rails[rail], memory, number,
                                            &registration->on[registration->count].region);
        if (status) {
            deregister_memory(worker, registration);
            return status;
        }
        write_u8(&next, rail);
        write_u64(&next, fi_mr_key(registration->on[registration->count].region));
        registration->on[registration->count++].rail = rail;
    }
    key->size = (size_t)(next - key->bytes);
    *result = registration;
    return TL_OK;
}

static tl_rdma_arm_result worker_arm(void *argument)
{
    struct fabric_worker *worker = argument;
    /* Nothing announces that a connection which held operations back has been made. */
    tl_rdma_arm_result state = worker->unissued ? TL_RDMA_POLLED : TL_RDMA_ARMED;
    for (struct rail *rail = worker->rails; rail < worker->rails + worker->rail_count; rail++) {
        for (struct endpoint *end = rail->endpoints; end < rail->endpoints + ENDPOINTS; end++) {
            if (!end->handle)
                continue;
            struct fid *waited = &end->completions->fid;
            int result = end->fd < 0 ? -FI_ENOSYS : fi_trywait(rail->fabric, &waited, 1);
            if (result == -FI_EAGAIN)
                return TL_RDMA_BUSY;
            if (result)
                state = TL_RDMA_POLLED;
        }
    }
    return state;
}

TL_PLUGIN_EXPORT const tl_rdma tl_libfabric_plugin = {
    .plugin = {sizeof(tl_rdma), tl_last_error},
    .library = "libfabric",
    .soname = "libfabric.so.1",
    /* libfabric has no call that sets these: fi_param_get() reads only the environment. MSG_RX_SIZE
     * keeps the receive queue at its usual size when it is shared. The last three keep the shm and
     * PSM providers from handling signals. */
    .environment =
        (const char *const[]){"FI_MR_CACHE_MAX_COUNT=0", "FI_MR_CACHE_MONITOR=disabled",
                              "FI_MR_CUDA_CACHE_MONITOR_ENABLED=0",
                              "FI_MR_ROCR_CACHE_MONITOR_ENABLED=0", "FI_OFI_RXM_MSG_RX_SIZE=128",
                              "FI_EFA_ENABLE_SHM_TRANSFER=0", "IPATH_NO_BACKTRACE=1",
                              "HFI_NO_BACKTRACE=1", NULL},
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
    .connect = peer_connect,
    .disconnect = peer_disconnect,
    .import_key = peer_import_key,
    .drop_key = free,
    .post = peer_post,
    .poll = worker_poll,
    .arm = worker_arm,
};
