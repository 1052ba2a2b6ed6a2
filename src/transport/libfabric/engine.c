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
    /* It reads its settings in its first call. */
    struct fi_info *offers;
    if (rails_survey(TL_NIC_TCP, &offers) == TL_OK)
        fabric.fi_freeinfo(offers);
    return TL_OK;
}

static void engine_stop(void *argument)
{
    struct engine *engine = argument;
    for (size_t i = 0; i < engine->rail_count; i++)
        rail_close_endpoint(&engine->rails[i], SERVING);
}

static void engine_close(void *argument)
{
    struct engine *engine = argument;
    for (size_t i = 0; i < engine->rail_count; i++)
        rail_close(&engine->rails[i]);
    if (engine->epoll >= 0)
        close(engine->epoll);
    free(engine);
}

/* An engine's address is the names of its serving endpoints, end to end. */
static tl_status add_rail(struct engine *engine, const struct fi_info *offers, const tl_nic *nic,
                          tl_rdma_blob *address)
{
    struct rail *rail = &engine->rails[engine->rail_count++];
    size_t size = MAX_NAME_SIZE;
    tl_status status = rail_open(rail, offers, nic, engine->epoll);
    if (!status)
        status = check(fi_getname(&rail->endpoints[SERVING].handle->fid,
                                  address->bytes + address->size, &size),
                       "fi_getname");
    if (status)
        return status;
    if (engine->name_size && size != engine->name_size)
        return FAIL(TL_ERR_UNSUPPORTED,
                    "%s has another kind of address than the other NICs; choose NICs that are "
                    "alike with `rdma_devices` (TOWLINE_RDMA_DEVICES)",
                    nic->name);
    address->size += engine->name_size = size;
    return TL_OK;
}

static tl_status engine_open(const tl_nic *nics, size_t count, tl_rdma_traits *traits,
                             void **result)
{
    uint32_t version = fabric.fi_version();
    if (nics->kind == TL_NIC_TCP && version < FI_VERSION(1, 18))
        return FAIL(TL_ERR_UNSUPPORTED, "its TCP provider is too old, and crashes on a cancel");
    struct engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return FAIL_NO_MEMORY("libfabric");
    snprintf(traits->version, sizeof traits->version, "%u.%u", FI_MAJOR(version),
             FI_MINOR(version));
    traits->address.size = 0;
    traits->fd = engine->epoll = epoll_create1(EPOLL_CLOEXEC);
    struct fi_info *offers = NULL;
    tl_status status = engine->epoll < 0 ? FAIL(TL_ERR_SYSTEM, "cannot create an epoll set: %m")
                                         : rails_survey(nics->kind, &offers);
    for (size_t i = 0; i < count && !status; i++)
        status = add_rail(engine, offers, &nics[i], &traits->address);
    fabric.fi_freeinfo(offers);
    if (status)
        engine_close(engine);
    else
        *result = engine;
    return status;
}

static void unpin(void *engine, void *argument)
{
    (void)engine;
    struct pin *pin = argument;
    for (size_t i = 0; i < pin->count; i++)
        fi_close(&pin->on[i].region->fid);
    free(pin);
}

static tl_status pin_on(struct rail *rail, const tl_rdma_memory *memory, uint64_t key,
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
    } wanted = {0};
    struct iovec range = {(void *)(uintptr_t)memory->address, memory->size};
    wanted.known.mr_iov = &range;
    wanted.known.iov_count = 1;
    wanted.known.access =
        FI_WRITE | FI_REMOTE_READ | (memory->is_read_only ? 0 : FI_READ | FI_REMOTE_WRITE);
    wanted.known.requested_key = key;
    wanted.known.iface = interfaces[memory->place];
    wanted.known.device.cuda = memory->place == TL_RDMA_HOST ? 0 : memory->gpu;
    return check(fi_mr_regattr(rail->domain, &wanted.known, 0, region), "fi_mr_regattr");
}

/* A key is what to subtract from an address, then a rail's number and its key for each rail. */
static tl_status pin(void *argument, const tl_rdma_memory *memory, tl_rdma_blob *key, void **result)
{
    struct engine *engine = argument;
    struct pin *pin = calloc(1, sizeof *pin);
    if (!pin)
        return FAIL_NO_MEMORY("a registration");
    uint8_t *next = key->bytes;
    bool takes_addresses = engine->rails->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    write_u64(&next, takes_addresses ? 0 : memory->address);
    /* Where more rails are equally near than a pin takes, each pin begins at another. */
    uint64_t number = ++engine->last_key;
    for (size_t i = 0; i < engine->rail_count && pin->count < RAILS_PER_PIN; i++) {
        size_t rail = (number + i) % engine->rail_count;
        if (!(memory->nearest >> rail & 1))
            continue;
        tl_status status =
            pin_on(&engine->rails[rail], memory, number, &pin->on[pin->count].region);
        if (status) {
            unpin(engine, pin);
            return status;
        }
        write_u8(&next, rail);
        write_u64(&next, fi_mr_key(pin->on[pin->count].region));
        pin->on[pin->count++].rail = rail;
    }
    key->size = (size_t)(next - key->bytes);
    *result = pin;
    return TL_OK;
}

static tl_rdma_rest engine_rest(void *argument)
{
    struct engine *engine = argument;
    /* Nothing announces that a connection which held operations back has been made. */
    tl_rdma_rest rest = engine->unissued ? TL_RDMA_POLLED : TL_RDMA_ARMED;
    for (struct rail *rail = engine->rails; rail < engine->rails + engine->rail_count; rail++) {
        for (struct endpoint *end = rail->endpoints; end < rail->endpoints + ENDPOINTS; end++) {
            if (!end->handle)
                continue;
            struct fid *waited = &end->completions->fid;
            int result = end->fd < 0 ? -FI_ENOSYS : fi_trywait(rail->fabric, &waited, 1);
            if (result == -FI_EAGAIN)
                return TL_RDMA_BUSY;
            if (result)
                rest = TL_RDMA_POLLED;
        }
    }
    return rest;
}

TL_PLUGIN_EXPORT const tl_rdma tl_libfabric_plugin = {
    .plugin = {sizeof(tl_rdma), tl_last_error},
    .library = "libfabric",
    .soname = "libfabric.so.1",
    /* The queue keeps its usual size when it is shared. The last three keep providers that come
     * with it from handling signals. */
    .environment =
        (const char *const[]){"FI_MR_CACHE_MAX_COUNT=0", "FI_MR_CACHE_MONITOR=disabled",
                              "FI_MR_CUDA_CACHE_MONITOR_ENABLED=0",
                              "FI_MR_ROCR_CACHE_MONITOR_ENABLED=0", "FI_OFI_RXM_MSG_RX_SIZE=128",
                              "FI_EFA_ENABLE_SHM_TRANSFER=0", "IPATH_NO_BACKTRACE=1",
                              "HFI_NO_BACKTRACE=1", NULL},
    /* Verbs peers send each other credits as they connect, and libfabric frees a connection before
     * it handles the messages queued for it. If one end has a shared receive queue, neither sends.
     */
    .preferences = (const char *const[]){"FI_OFI_RXM_USE_SRX=1", NULL},
    .start = start,
    .open = engine_open,
    .stop = engine_stop,
    .close = engine_close,
    .pin = pin,
    .unpin = unpin,
    .connect = link_connect,
    .disconnect = link_disconnect,
    .import_key = link_import_key,
    .drop_key = free,
    .post = link_post,
    .poll = links_poll,
    .rest = engine_rest,
};
