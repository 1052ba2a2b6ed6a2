/* A region is pinned on its nearest NICs from its registration on, by a thread of its own. Until
 * that is done, or if it fails, the region's bytes take the packed path. */
#include "exec/rdma/link.h"
#include "memory/device/device.h"
#include "platform/pages.h"

struct mr *mr_find(const struct rdma *rdma, uint64_t key)
{
    struct mr *mr = NULL;
    if (rdma)
        HASH_FIND(hh, rdma->mrs, &key, sizeof key, mr);
    return mr;
}

const char *mr_failure(const struct mr *mr)
{
    return mr->packed ? (const char *)mr->packed : "out of memory for a key";
}

/* ---- Pinning: without the lock, but for pin() itself ---- */

struct pinning {
    struct mr *mr;
    uint64_t locked; /* by other regions */
    uint32_t nearest, nics;
    uint8_t keys[MAX_RKEYS_SIZE], *end;
};

/* Regions may lock half of `ulimit -l`. The rest is left to the library and the packed path,
 * without which no RDMA would work at all. */
static bool has_room(const struct pinning *pinning)
{
    const struct mr *mr = pinning->mr;
    uint64_t copies = 1 + (unsigned)__builtin_popcount(pinning->nics);
    return mr->memory.gpu >= 0 || workers_are_software(workers_of(mr->rdma)) ||
           pages_may_lock(2 * (pinning->locked + copies * mr->memory.size));
}

/* Succeeds if any NIC takes the memory. Each rkey is a NIC's number, a size and that many bytes. */
static tl_status register_on_nearest(struct pinning *pinning)
{
    struct mr *mr = pinning->mr;
    struct backend *backend = &workers_of(mr->rdma)->backend;
    tl_status status = FAIL(TL_ERR_UNSUPPORTED, "it would lock more than half of what is allowed");
    for (uint32_t left = pinning->nearest; left && has_room(pinning); left &= left - 1) {
        unsigned nic = nth_bit(left, 0);
        tl_rdma_blob key;
        if (pinning->end + 3 + sizeof key.bytes > pinning->keys + sizeof pinning->keys ||
            (status = backend_register(backend, nic, &mr->memory, &key, &mr->handles[nic])))
            continue;
        pinning->nics |= 1u << nic;

        write_u8(&pinning->end, nic);
        write_u16(&pinning->end, key.size);
        write_bytes(&pinning->end, key.bytes, key.size);
    }
    return pinning->nics ? TL_OK : status;
}

static tl_status register_host(struct pinning *pinning)
{
    const struct workers *workers = workers_of(pinning->mr->rdma);

    pinning->nearest =
        nics_near_node(&workers->backend.nics, numa_node_of(pinning->mr->memory.address));
    return register_on_nearest(pinning);
}

static tl_status register_gpu(struct pinning *pinning)
{
    char bus_id[DEVICE_BUS_ID_SIZE];
    tl_status status = device_bus_id(pinning->mr->memory.gpu, bus_id);
    if (status)
        return status;

    pinning->nearest =
        nics_near_device(&workers_of(pinning->mr->rdma)->backend.nics, SYSFS, bus_id);
    return register_on_nearest(pinning);
}

static uint64_t locked_by(const struct mr *mr)
{
    return mr->memory.gpu < 0 ? mr->memory.size * (unsigned)__builtin_popcount(mr->nics) : 0;
}

static void release_if_unused(struct mr *mr);

static void pin(struct slow_call *call)
{
    struct mr *mr = CONTAINER_OF(call, struct mr, call);
    struct rdma *rdma = mr->rdma;
    struct pinning pinning = {mr, rdma->locked_bytes, .end = pinning.keys};
    context_unlock(rdma->context);
    tl_status status = mr->memory.gpu < 0 ? register_host(&pinning) : register_gpu(&pinning);
    context_lock(rdma->context);
    size_t size = status ? strlen(tl_last_error()) + 1 : (size_t)(pinning.end - pinning.keys);
    if ((mr->packed = malloc(size)))
        memcpy(mr->packed, status ? (const void *)tl_last_error() : pinning.keys,
               mr->packed_size = size);
    mr->nics = pinning.nics;
    mr->state = status || !mr->packed ? MR_FAILED : MR_REGISTERED;
    rdma->locked_bytes += locked_by(mr);
    rdma->home_nics |= mr->memory.gpu < 0 ? 0 : pinning.nearest;
    const struct region *region = region_by_key(&rdma->executor->net->registry->regions, mr->key);
    char text[REGION_TEXT_SIZE];
    /* The kernel pins no file's pages for long, and UCX none that cannot be written. Nothing would
     * help there. */
    if (mr->state == MR_FAILED && region && !region->is_file_backed &&
        (mr->memory.gpu >= 0 || !(region->flags & TL_REGION_READ_ONLY)))
        workers_warn_unpinned(workers_of(rdma), mr->memory.gpu >= 0, region_format(region, text),
                              mr_failure(mr));
    if (region && region->rkey_was_wanted)
        rkey_servers_announce(rdma, mr->key);
    release_if_unused(mr);
}

/* A NIC would go on using GPU pages that had been swapped out, and would keep them allocated. A TCP
 * provider pins nothing, so a truncated file would raise SIGBUS in it. */
static bool may_be_pinned(struct rdma *rdma, const struct region *region)
{
    return !region->is_swappable &&
           !(region->is_file_backed && workers_are_software(workers_of(rdma)));
}

struct mr *mr_request(struct rdma *rdma, const struct region *region)
{
    struct mr *mr = mr_find(rdma, region->key);
    if (mr || !may_be_pinned(rdma, region) || !(mr = HASH_ADD_NEW(rdma->mrs, key, region->key)))
        return mr;
    unsigned rights = TL_RDMA_LOCAL_WRITE | TL_RDMA_REMOTE_READ | TL_RDMA_REMOTE_WRITE;
    if (region->flags & TL_REGION_READ_ONLY)
        rights &= TL_RDMA_REMOTE_READ;
    if (region->flags & TL_REGION_LEASE_ONLY)
        rights &= TL_RDMA_LOCAL_WRITE;
    mr->rdma = rdma;
    mr->memory = (tl_rdma_memory){region->address, region->size, rights, TL_RDMA_HOST,
                                  TL_REGION_GPU(region->flags)};
    mr->call.run = pin;
    slow_call_queue(&rdma->pinning, &mr->call);
    return mr;
}

/* Pinning a mapped file would read all of it, and no peer gets a key to a lease-only region. So
 * those wait until a transfer could use them. */
void mr_region_added(struct region_observer *observer, const struct region *region)
{
    struct rdma *rdma = CONTAINER_OF(observer, struct rdma_executor, observer)->running;
    if (rdma && rdma->context->options.rdma_direct != TRISTATE_OFF && region->size &&
        !region->is_file_backed && !(region->flags & TL_REGION_LEASE_ONLY))
        mr_request(rdma, region);
}

/* ---- Releasing ---- */

static void forget(struct mr *mr)
{
    struct rdma *rdma = mr->rdma;
    rdma->locked_bytes -= locked_by(mr);
    HASH_DEL(rdma->mrs, mr);
    free(mr->packed);
    free(mr);
    progress_wake_waiters(&rdma->context->progress);
}

static void unpin(struct slow_call *call)
{
    struct mr *mr = CONTAINER_OF(call, struct mr, call);
    const struct backend *backend = &workers_of(mr->rdma)->backend;
    context_unlock(mr->rdma->context);
    for (uint32_t left = mr->nics; left; left &= left - 1)
        backend->table->deregister_memory(backend->workers[nth_bit(left, 0)],
                                          mr->handles[nth_bit(left, 0)]);
    context_lock(mr->rdma->context);
    forget(mr);
}

static void release_if_unused(struct mr *mr)
{
    if (!mr->is_revoked || mr->users || mr->state == MR_PINNING)
        return;
    mr->call.run = unpin;
    slow_call_queue(&mr->rdma->unpinning, &mr->call);
}

void mr_put(struct mr *mr)
{
    mr->users--;
    release_if_unused(mr);
}

static void revoke_mr(struct mr *mr)
{
    if (mr->is_revoked)
        return;
    mr->is_revoked = true;
    if (mr->state == MR_PINNING && slow_call_withdraw(&mr->rdma->pinning, &mr->call))
        forget(mr);
    else
        release_if_unused(mr);
}

void mr_revoke(struct region_observer *observer, const struct region *region)
{
    struct rdma *rdma = CONTAINER_OF(observer, struct rdma_executor, observer)->running;
    struct mr *mr = mr_find(rdma, region->key);
    if (rdma && region->rkey_was_wanted)
        rkey_servers_announce(rdma, region->key);
    if (!mr)
        return;
    if (mr->users)
        links_fail_users(rdma, mr, region);
    revoke_mr(mr);
}

bool mr_is_released(const struct region_observer *observer, uint64_t key)
{
    return !mr_find(CONTAINER_OF(observer, struct rdma_executor, observer)->running, key);
}

void mrs_close(struct rdma *rdma)
{
    struct mr *mr, *next;
    HASH_ITER (hh, rdma->mrs, mr, next)
        revoke_mr(mr);
    slow_thread_stop(&rdma->pinning);
    slow_thread_stop(&rdma->unpinning);
}
