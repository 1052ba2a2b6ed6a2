/* A region is pinned when a transfer or a peer first needs it, and stays so until it is
 * deregistered. So memory that never leaves the host is never locked. */
#include "core/rdma/driver.h"
#include "core/rdma/link.h"
#include "memory/device/device.h"

struct pin *pin_find(const struct rdma *rdma, uint64_t key)
{
    struct pin *pin = NULL;
    if (rdma)
        HASH_FIND(hh, rdma->pins, &key, sizeof key, pin);
    return pin;
}

struct pin *pin_want(struct rdma *rdma, const struct region *region)
{
    struct pin *pin = pin_find(rdma, region->key);
    if (pin || !(pin = calloc(1, sizeof *pin)))
        return pin;
    pin->key = region->key;
    pin->memory = (tl_rdma_memory){.address = region->address,
                                   .size = region->size,
                                   .is_read_only = region->flags & TL_REGION_READ_ONLY,
                                   .gpu = TL_REGION_GPU(region->flags)};
    HASH_ADD(hh, rdma->pins, key, sizeof pin->key, pin);
    if (!HASH_ADDED(pin, hh)) {
        free(pin);
        return NULL;
    }
    DL_APPEND(rdma->chores, pin);
    driver_wake(rdma);
    return pin;
}

struct pinning {
    struct rdma *rdma;
    tl_rdma_memory memory;
    void *handle;
};

static tl_status call_pin(void *argument)
{
    struct pinning *pinning = argument;
    struct backend *backend = &pinning->rdma->backend;
    return BACKEND(backend, pin, backend->engine, &pinning->memory, &pinning->rdma->key,
                   &pinning->handle);
}

static tl_status pin_near(struct pinning *pinning)
{
    const struct nics *nics = &pinning->rdma->nics;
    tl_rdma_memory *memory = &pinning->memory;
    if (memory->gpu < 0) {
        memory->nearest = nics_near_node(nics, numa_node_of(memory->address));
        tl_status status = call_pin(pinning);
        return status ? FAIL(status, "%s; check `ulimit -l`", tl_last_error()) : TL_OK;
    }
    char bus_id[DEVICE_BUS_ID_SIZE];
    tl_gpu_info gpus;
    tl_status status = tl_gpu_describe(&gpus, sizeof gpus) ?: device_bus_id(memory->gpu, bus_id);
    if (status)
        return status;
    memory->place = strcmp(gpus.runtime, "cuda") == 0 ? TL_RDMA_CUDA : TL_RDMA_HIP;
    memory->nearest = nics_near_device(nics, SYSFS, bus_id);
    return device_run_on(memory->gpu, call_pin, pinning);
}

static void hold(struct rdma *rdma, struct pin *pin)
{
    struct pinning pinning = {rdma, pin->memory};
    agent_unlock(rdma->agent);
    tl_status status = pin_near(&pinning);
    agent_lock(rdma->agent);
    size_t size = status ? strlen(tl_last_error()) + 1 : rdma->key.size;
    if ((pin->packed = malloc(size))) {
        memcpy(pin->packed, status ? (const void *)tl_last_error() : rdma->key.bytes, size);
        pin->packed_size = size;
    }
    pin->handle = pinning.handle;
    pin->state = status || !pin->packed ? PIN_FAILED : PIN_HELD;
    if (!pin->is_revoked)
        DL_DELETE(rdma->chores, pin);
    desks_wake(rdma);
}

const char *pin_failure(const struct pin *pin)
{
    return pin && pin->packed ? pin->packed : "out of memory for a key";
}

static void release(struct rdma *rdma, struct pin *pin)
{
    agent_unlock(rdma->agent);
    if (pin->handle)
        rdma->backend.table->unpin(rdma->backend.engine, pin->handle);
    agent_lock(rdma->agent);
    if (pin->is_revoked || pin->state == PIN_WANTED)
        DL_DELETE(rdma->chores, pin);
    HASH_DEL(rdma->pins, pin);
    free(pin->packed);
    free(pin);
    progress_announce(&rdma->agent->progress);
}

struct pin *pins_next_chore(const struct rdma *rdma)
{
    struct pin *pin = rdma->chores;
    while (pin && pin->is_revoked && links_use(rdma, pin->handle))
        pin = pin->next;
    return pin;
}

void pin_tend(struct rdma *rdma, struct pin *pin)
{
    (pin->is_revoked ? release : hold)(rdma, pin);
}

void pins_release_all(struct rdma *rdma)
{
    while (rdma->pins)
        release(rdma, rdma->pins); /* NOLINT(clang-analyzer-unix.Malloc): it leaves the table */
}

void rdma_revoke_region(tl_agent *agent, const struct region *region)
{
    struct rdma *rdma = agent->rdma.running;
    struct pin *pin = pin_find(rdma, region->key);
    if (!pin)
        return;
    if (pin->state != PIN_WANTED)
        DL_APPEND(rdma->chores, pin);
    pin->is_revoked = true;
    if (pin->was_granted)
        rdma->revoked[rdma->revocations++ % RECENT_REVOCATIONS] = region->key;
    links_fail_users(rdma, pin->handle, region);
    desks_wake(rdma);
    driver_wake(rdma);
}

struct awaited_pin {
    const tl_agent *agent;
    uint64_t key;
};

static bool is_released(void *argument)
{
    const struct awaited_pin *awaited = argument;
    return !pin_find(awaited->agent->rdma.running, awaited->key);
}

void rdma_await_region(tl_agent *agent, uint64_t key)
{
    progress_sleep(&agent->progress, is_released, &(struct awaited_pin){agent, key}, NEVER);
}
