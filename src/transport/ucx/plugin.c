/* Starting UCX, and a worker's life and memory. */
#include "platform/bytes.h"
#include "platform/libraries.h"
#include "platform/util.h"
#include "transport/memlock.h"
#include "transport/ucx/survey.h"
#include "transport/ucx/ucx.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define VERSION(major, minor) ((major) * 1000U + (minor))
#define ROCM_COPY_KEY_SIZE 16
#define LONGEST_FLUSH (100 * MILLISECOND)

struct ucx_calls ucx;

static unsigned version, patch;

/* What UCX pins for the transports of a worker's two UCP workers. */
static const size_t pinned_for[] = {[TL_NIC_VERBS] = 128 * MIB, [TL_NIC_TCP] = 0};
static atomic_size_t reserved;

static tl_status start(void *library)
{
#define BIND(name)                                \
    if (!library_bind(library, #name, &ucx.name)) \
        return FAIL(TL_ERR_UNSUPPORTED, "%s has no %s", library_path(library), #name);
    UCX_CALLS(BIND)
    unsigned major, minor;
    ucx.ucp_get_version(&major, &minor, &patch);
    version = VERSION(major, minor);
    if (version < VERSION(1, 13))
        return FAIL(TL_ERR_UNSUPPORTED, "%s is UCX %u.%u, and 1.13 is the oldest that will do",
                    library_path(library), major, minor);
    return TL_OK;
}

/* Whether the user has made a setting, for any of UCX's transports. */
static bool is_set(const char *name)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "UCX_*%s=*", name);
    for (char **variable = environ; *variable; variable++) {
        if (!fnmatch(pattern, *variable, 0))
            return true;
    }
    return false;
}

/* These settings override UCX_* variables, unless they ask is_set(). Other variables, such as the
 * GID index, apply as usual. */
static tl_status configure(ucp_config_t *config, const tl_nic *nic)
{
    bool is_tcp = nic->kind == TL_NIC_TCP;
    char device[sizeof nic->name + 12], zcopy_from[12];
    snprintf(device, sizeof device, is_tcp ? "%s" : "%s:%u", nic->name, nic->port);
    snprintf(zcopy_from, sizeof zcopy_from, "%d", ZCOPY_FROM);
    const struct {
        const char *name, *value;
        bool applies;
    } settings[] = {
        {"NET_DEVICES", device, true},
        {"TLS", is_tcp ? "tcp" : "ib,cuda_copy,rocm_copy", true},
        {"WARN_INVALID_CONFIG", "n", !is_tcp}, /* a build lacks one GPU's transport, or both */

        /* A cached or widened registration would outlive, or outreach, its region. */
        {"RCACHE_ENABLE", "n", true},
        {"REG_METHODS", "direct", !is_tcp && version < VERSION(1, 15)},
        {"MEMTYPE_REG_WHOLE_ALLOC_TYPES", "", version >= VERSION(1, 16)},
        /* Without its cache, UCX would copy, to save registrations that have all been made. */
        {"ZCOPY_THRESH", zcopy_from, !is_tcp && !getenv("UCX_ZCOPY_THRESH")},
        /* Nothing here uses rendezvous, whose needs rule lanes out for large puts and gets. */
        {"RNDV_THRESH", "inf", true},
        /* Emulated puts and gets go around the NIC's check of the key. */
        {"PROTO_ENABLE", "y", !is_tcp && version >= VERSION(1, 16)},
        {"PROTOS", "^put/am/bcopy,get/am/bcopy", !is_tcp && version >= VERSION(1, 16)},
        {"PROTO_EMULATION_ENABLE", "n", !is_tcp && version >= VERSION(1, 22)},
        /* With inline responses, no protocol is left to read 64 bytes or fewer into GPU memory. */
        {"IB_TX_INLINE_RESP", "0", !is_tcp},
        /* UCX relaxes PCIe ordering unasked on few processors. On others, strict ordering can cost
         * more than half of the bandwidth. */
        {"IB_PCI_RELAXED_ORDERING", "try",
         !is_tcp && version >= VERSION(1, 18) && !is_set("PCI_RELAXED_ORDERING")},
        /* Each transport of each UCP worker would pin 4,096 receive buffers of 8 KiB. */
        {"IB_RX_QUEUE_LEN", "1024", !is_tcp && !is_set("RX_QUEUE_LEN")},
    };
    tl_status status = TL_OK;
    for (size_t i = 0; i < sizeof settings / sizeof *settings && !status; i++) {
        if (settings[i].applies)
            status = check(ucx.ucp_config_modify(config, settings[i].name, settings[i].value),
                           settings[i].name);
    }
    return status;
}

static tl_status open_context(struct ucx_worker *worker, const tl_nic *nic)
{
    ucp_config_t *config;
    tl_status status = check(ucx.ucp_config_read(NULL, NULL, &config), "ucp_config_read");
    if (status)
        return status;
    /* A shared context has the locks that let memory be registered beside the traffic. */
    ucp_params_t params = {.field_mask =
                               UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                           .mt_workers_shared = 1};
    status = configure(config, nic);
    /* Newer headers only add fields, which the masks leave out. */
    ucs_status_t result =
        status ? UCS_OK : ucx.ucp_init_version(1, 13, &params, config, &worker->context);
    if (result == UCS_ERR_NO_DEVICE)
        status = FAIL(TL_ERR_UNSUPPORTED,
                      "it cannot use %s: it may be a build without verbs, as PyPI's is, or "
                      "/dev/infiniband may be out of reach",
                      nic->name);
    else if (result)
        status = check(result, "ucp_init");
    ucx.ucp_config_release(config);
    ucp_context_attr_t found = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    if (!status)
        status = check(ucx.ucp_context_query(worker->context, &found), "ucp_context_query");
    worker->memory_types = found.memory_types;
    return status;
}

static tl_status fill_blob(tl_rdma_blob *blob, const void *bytes, size_t size)
{
    if (size > sizeof blob->bytes)
        return FAIL(TL_ERR_UNSUPPORTED, "its %zu-byte address or key is too long", size);
    memcpy(blob->bytes, bytes, blob->size = size);
    return TL_OK;
}

static tl_status open_target(struct ucx_worker *worker, const tl_nic *nic, tl_rdma_traits *traits)
{
    ucp_address_t *address;
    size_t size;
    tl_status status = ucx_create_worker(worker, &worker->target) ?: channels_start(worker, nic);
    if (!status)
        status = check(ucx.ucp_worker_get_address(worker->target, &address, &size),
                       "ucp_worker_get_address");
    if (status)
        return status;
    status = fill_blob(&traits->address, address, size);
    ucx.ucp_worker_release_address(worker->target, address);
    return status;
}

static bool worker_poll(void *argument)
{
    struct ucx_worker *worker = argument;
    bool has_moved = false;
    if (worker->initiator && (worker->batches || worker->initiator_may_have_events))
        has_moved = worker->initiator_may_have_events = ucx.ucp_worker_progress(worker->initiator);
    has_moved |= ucx.ucp_worker_progress(worker->target) != 0;
    if (worker->dead_channels)
        channels_sweep(worker, false);
    return has_moved;
}

static tl_rdma_arm_result worker_arm(void *argument)
{
    struct ucx_worker *worker = argument;
    worker->initiator_may_have_events = true;
    ucs_status_t result = ucx.ucp_worker_arm(worker->target);
    if (!result && worker->initiator)
        result = ucx.ucp_worker_arm(worker->initiator);
    return result == UCS_OK         ? TL_RDMA_ARMED
           : result == UCS_ERR_BUSY ? TL_RDMA_BUSY
                                    : TL_RDMA_POLLED;
}

static void destroy_worker(ucp_worker_h *handle)
{
    /* Closing an endpoint takes a few turns. */
    for (int turn = 0; *handle && turn < 100; turn++)
        ucx.ucp_worker_progress(*handle);
    if (*handle)
        ucx.ucp_worker_destroy(*handle);
    *handle = NULL;
}

static void worker_stop(void *argument)
{
    struct ucx_worker *worker = argument;
    for (int64_t until = clock_now() + LONGEST_FLUSH; worker->sends && clock_now() < until;) {
        if (!worker_poll(worker))
            usleep(100);
    }
    channels_sweep(worker, true);
    destroy_worker(&worker->initiator);
    destroy_worker(&worker->target);
}

static void worker_close(void *argument)
{
    struct ucx_worker *worker = argument;
    if (worker->copied)
        ucx.ucp_dt_destroy(worker->copied);
    if (worker->context)
        ucx.ucp_cleanup(worker->context);
    if (worker->epoll >= 0)
        close(worker->epoll);
    reserved -= pinned_for[worker->nic.kind];
    free(worker);
}

static tl_status worker_open(const tl_nic *nic, const tl_rdma_events *events,
                             tl_rdma_traits *traits, void **result)
{
    if (nic->kind == TL_NIC_EFA)
        return FAIL(TL_ERR_UNSUPPORTED, "EFA is driven through libfabric");
    struct ucx_worker *worker = calloc(1, sizeof *worker);
    tl_status status =
        worker ? memlock_reserve(&reserved, nic, pinned_for[nic->kind]) : FAIL_NO_MEMORY("UCX");
    if (status) {
        free(worker);
        return status;
    }
    worker->events = *events;
    worker->nic = *nic;
    snprintf(traits->version, sizeof traits->version, "%u.%u.%u", version / 1000, version % 1000,
             patch);
    traits->enforces_rights = false; /* on verbs, UCX registers all memory with every right */
    traits->fd = worker->epoll = epoll_create1(EPOLL_CLOEXEC);
    status = worker->epoll < 0
                           ? FAIL(TL_ERR_UNSUPPORTED, "cannot create an epoll set: %m")
                           : open_context(worker, nic) ?: open_target(worker, nic, traits);
    if (status) {
        worker_stop(worker);
        worker_close(worker);
    } else {
        *result = worker;
    }
    return status;
}

static void deregister_memory(void *worker, void *registration)
{
    ucx.ucp_mem_unmap(((struct ucx_worker *)worker)->context, registration);
}

/* ucp_mem_map() succeeds even if no NIC takes that type of memory, and only the packed rkey tells.
 * That is a map of memory domains, the memory's type, and a sized key for each domain. CUDA's
 * copying domain has an empty key. */
static bool has_nic_key(const tl_rdma_blob *key)
{
    struct reader reader = {key->bytes, key->size};
    int domains = __builtin_popcountll(read_u64(&reader));
    read_span(&reader, 1);
    for (; domains; domains--) {
        size_t size = read_u8(&reader);
        if (read_span(&reader, size) && size && size != ROCM_COPY_KEY_SIZE)
            return true;
    }
    return false;
}

static tl_status fail_to_register(const struct ucx_worker *worker, tl_rdma_place place,
                                  const char *cause)
{
    static const char *const remedies[] = {
        "",
        "; GPUDirect RDMA needs the module nvidia-peermem (`modprobe nvidia-peermem`), or dma-buf, "
        "which takes NVIDIA's open kernel modules and Linux 5.12",
        "; GPU memory needs the peer-memory support of AMD's amdgpu-dkms driver, or dma-buf "
        "(UCX_ROCM_COPY_DMABUF=yes)"};
    return FAIL(TL_ERR_UNSUPPORTED, "UCX cannot register the memory with %s (%s)%s",
                worker->nic.name, cause, remedies[place]);
}

static tl_status register_memory(void *argument, const tl_rdma_memory *memory, tl_rdma_blob *key,
                                 void **result)
{
    static const ucs_memory_type_t types[] = {UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_CUDA,
                                              UCS_MEMORY_TYPE_ROCM};
    struct ucx_worker *worker = argument;
    if (!(worker->memory_types >> types[memory->place] & 1))
        return FAIL(TL_ERR_UNSUPPORTED, "this UCX was built without %s; install one that has it",
                    memory->place == TL_RDMA_CUDA ? "CUDA" : "ROCm");
    /* The older protocols copy a short put or get with the CPU, wherever its memory is. */
    if (memory->place != TL_RDMA_HOST && version < VERSION(1, 16))
        return FAIL(TL_ERR_UNSUPPORTED,
                    "this UCX is too old for GPU memory; install 1.19 or later");
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = (void *)(uintptr_t)memory->address,
        .length = memory->size,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ |
                (memory->rights & TL_RDMA_LOCAL_WRITE ? UCP_MEM_MAP_PROT_LOCAL_WRITE : 0) |
                (memory->rights & TL_RDMA_REMOTE_READ ? UCP_MEM_MAP_PROT_REMOTE_READ : 0) |
                (memory->rights & TL_RDMA_REMOTE_WRITE ? UCP_MEM_MAP_PROT_REMOTE_WRITE : 0),
        .memory_type = types[memory->place]};
    ucp_mem_h handle;
    ucs_status_t mapped = ucx.ucp_mem_map(worker->context, &params, &handle);
    if (mapped)
        return fail_to_register(worker, memory->place, ucx.ucs_status_string(mapped));
    void *packed;
    size_t size;
    tl_status status =
        check(ucx.ucp_rkey_pack(worker->context, handle, &packed, &size), "ucp_rkey_pack");
    if (!status) {
        status = fill_blob(key, packed, size);
        ucx.ucp_rkey_buffer_release(packed);
    }
    if (!status && worker->nic.kind != TL_NIC_TCP && !has_nic_key(key))
        status = fail_to_register(worker, memory->place, "the NIC does not take that type");
    if (status)
        deregister_memory(worker, handle);
    else
        *result = handle;
    return status;
}

TL_PLUGIN_EXPORT const tl_rdma tl_ucx_plugin = {
    .plugin = {sizeof(tl_rdma), tl_last_error},
    .library = "libucp",
    .soname = "libucp.so.0",
    /* ucp_config_modify() comes too late for these. The constructors of libucs and its modules read
     * them inside dlopen(), and then install signal handlers, patch mmap() and start a thread. The
     * memory type cache needs those patches, and a call to turn it off would also reach a copy of
     * UCX that the program has set up for itself. */
    .environment =
        (const char *const[]){"UCX_ERROR_SIGNALS=", "UCX_HANDLE_ERRORS=none", "UCX_DEBUG_SIGNO=0",
                              "UCX_MEM_EVENTS=n", "UCX_MEMTYPE_CACHE=n", "UCX_VFS_ENABLE=n", NULL},
    .start = start,
    .carried = "ucx/lib/libucp.towline.so",
    .survey = ucx_survey,
    .open = worker_open,
    .stop = worker_stop,
    .close = worker_close,
    .register_memory = register_memory,
    .deregister_memory = deregister_memory,
    .connect = endpoint_connect,
    .disconnect = endpoint_disconnect,
    .post = endpoint_post,
    .open_channel = channel_open,
    .close_channel = channel_close,
    .send = channel_send,
    .poll = worker_poll,
    .arm = worker_arm,
};
