/* The ucx plugin: one UCP worker for an agent, and an endpoint for each peer. UCX itself chooses
 * among the NICs, by their distance from the memory. */
#include "platform/libraries.h"
#include "platform/text.h"
#include "transport/ucx/survey.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <towline/rdma.h>
#include <ucp/api/ucp.h>

#define VERSION(major, minor) ((major) * 1000U + (minor))

#define UCX_CALLS(X)              \
    X(ucp_get_version)            \
    X(ucp_config_read)            \
    X(ucp_config_modify)          \
    X(ucp_config_release)         \
    X(ucp_init_version)           \
    X(ucp_context_query)          \
    X(ucp_cleanup)                \
    X(ucp_worker_create)          \
    X(ucp_worker_get_address)     \
    X(ucp_worker_release_address) \
    X(ucp_worker_get_efd)         \
    X(ucp_worker_progress)        \
    X(ucp_worker_arm)             \
    X(ucp_worker_destroy)         \
    X(ucp_mem_map)                \
    X(ucp_mem_unmap)              \
    X(ucp_rkey_pack)              \
    X(ucp_rkey_buffer_release)    \
    X(ucp_rkey_destroy)           \
    X(ucp_ep_create)              \
    X(ucp_ep_rkey_unpack)         \
    X(ucp_ep_flush_nbx)           \
    X(ucp_ep_close_nbx)           \
    X(ucp_put_nbx)                \
    X(ucp_get_nbx)                \
    X(ucp_request_free)           \
    X(ucs_status_string)

#define UCX_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */

static struct {
    UCX_CALLS(UCX_POINTER)
} ucx;

struct ucx_worker {
    ucp_context_h context;
    ucp_worker_h handle;
    uint64_t memory_types;
};

static unsigned version, patch;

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

static tl_status check(ucs_status_t result, const char *call)
{
    return result ? FAIL(TL_ERR_UNSUPPORTED, "%s: %s", call, ucx.ucs_status_string(result)) : TL_OK;
}

/* These settings override UCX_* variables. Other variables, such as the GID index, apply as
 * usual. */
static tl_status configure(ucp_config_t *config, const tl_nic *nics, size_t count)
{
    bool is_tcp = nics->kind == TL_NIC_TCP;
    char devices[TL_MAX_NICS * (sizeof nics->name + 12)] = "";
    for (size_t i = 0; i < count; i++) {
        text_append(devices, sizeof devices, "%s%s", i ? "," : "", nics[i].name);
        if (!is_tcp)
            text_append(devices, sizeof devices, ":%u", nics[i].port);
    }
    const struct {
        const char *name, *value;
        bool applies;
    } settings[] = {
        {"NET_DEVICES", devices, true},
        {"TLS", is_tcp ? "tcp" : "ib,cuda_copy,rocm_copy", true},
        {"WARN_INVALID_CONFIG", "n", !is_tcp}, /* a build lacks one GPU's transport, or both */
        {"MAX_RMA_RAILS", "2", version >= VERSION(1, 16) && !getenv("UCX_MAX_RMA_RAILS")},
        /* A cached or widened registration would outlive, or outreach, its region. */
        {"RCACHE_ENABLE", "n", true},
        {"REG_METHODS", "direct", !is_tcp && version < VERSION(1, 15)},
        {"MEMTYPE_REG_WHOLE_ALLOC_TYPES", "", version >= VERSION(1, 16)},
        /* Without its cache, UCX would copy, to save registrations that have all been made. */
        {"ZCOPY_THRESH", "256", !is_tcp && !getenv("UCX_ZCOPY_THRESH")},
        /* Nothing here uses rendezvous, whose needs rule lanes out for large puts and gets. */
        {"RNDV_THRESH", "inf", true},
        /* Emulated puts and gets go around the NIC's check of the key. */
        {"PROTOS", "^put/am/bcopy,get/am/bcopy", !is_tcp && version >= VERSION(1, 16)},
        {"PROTO_EMULATION_ENABLE", "n", !is_tcp && version >= VERSION(1, 22)},
    };
    tl_status status = TL_OK;
    for (size_t i = 0; i < sizeof settings / sizeof *settings && !status; i++) {
        if (settings[i].applies)
            status = check(ucx.ucp_config_modify(config, settings[i].name, settings[i].value),
                           settings[i].name);
    }
    return status;
}

static tl_status open_context(struct ucx_worker *worker, const tl_nic *nics, size_t count)
{
    ucp_config_t *config;
    tl_status status = check(ucx.ucp_config_read(NULL, NULL, &config), "ucp_config_read");
    if (status)
        return status;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP};
    status = configure(config, nics, count);
    /* Newer headers only add fields, which the masks leave out. */
    ucs_status_t result =
        status ? UCS_OK : ucx.ucp_init_version(1, 13, &params, config, &worker->context);
    if (result == UCS_ERR_NO_DEVICE)
        status = FAIL(TL_ERR_UNSUPPORTED,
                      "it cannot use %s: it may be a build without verbs, as PyPI's is, or "
                      "/dev/infiniband may be out of reach",
                      nics->name);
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
        return FAIL(TL_ERR_UNSUPPORTED, "its %zu-byte address or key is too long; use fewer NICs",
                    size);
    memcpy(blob->bytes, bytes, blob->size = size);
    return TL_OK;
}

static tl_status create_worker(struct ucx_worker *worker, tl_rdma_traits *traits)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_address_t *address;
    size_t size;
    tl_status status =
        check(ucx.ucp_worker_create(worker->context, &params, &worker->handle), "ucp_worker_create")
            ?: check(ucx.ucp_worker_get_efd(worker->handle, &traits->fd), "ucp_worker_get_efd")
            ?: check(ucx.ucp_worker_get_address(worker->handle, &address, &size),
                     "ucp_worker_get_address");
    if (status)
        return status;
    status = fill_blob(&traits->address, address, size);
    ucx.ucp_worker_release_address(worker->handle, address);
    return status;
}

static void worker_stop(void *argument)
{
    struct ucx_worker *worker = argument;
    /* Closing an endpoint takes a few turns. */
    for (int turn = 0; worker->handle && turn < 100; turn++)
        ucx.ucp_worker_progress(worker->handle);
    if (worker->handle)
        ucx.ucp_worker_destroy(worker->handle);
    worker->handle = NULL;
}

static void worker_close(void *argument)
{
    struct ucx_worker *worker = argument;
    if (worker->context)
        ucx.ucp_cleanup(worker->context);
    free(worker);
}

static tl_status worker_open(const tl_nic *nics, size_t count, tl_rdma_traits *traits,
                             void **result)
{
    if (nics->kind == TL_NIC_EFA)
        return FAIL(TL_ERR_UNSUPPORTED, "EFA is driven through libfabric");
    struct ucx_worker *worker = calloc(1, sizeof *worker);
    if (!worker)
        return FAIL_NO_MEMORY("UCX");
    snprintf(traits->version, sizeof traits->version, "%u.%u.%u", version / 1000, version % 1000,
             patch);
    tl_status status = open_context(worker, nics, count) ?: create_worker(worker, traits);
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

static tl_status register_memory(void *argument, const tl_rdma_memory *memory, tl_rdma_blob *key,
                                 void **result)
{
    static const ucs_memory_type_t types[] = {UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_CUDA,
                                              UCS_MEMORY_TYPE_ROCM};
    struct ucx_worker *worker = argument;
    if (!(worker->memory_types >> types[memory->place] & 1))
        return FAIL(TL_ERR_UNSUPPORTED, "this UCX was built without %s; install one that has it",
                    memory->place == TL_RDMA_CUDA ? "CUDA" : "ROCm");
    unsigned writing = UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_WRITE;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = (void *)(uintptr_t)memory->address,
        .length = memory->size,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ |
                (memory->is_read_only ? 0 : writing),
        .memory_type = types[memory->place]};
    ucp_mem_h handle;
    tl_status status = check(ucx.ucp_mem_map(worker->context, &params, &handle), "ucp_mem_map");
    if (status)
        return status;
    void *packed;
    size_t size;
    status = check(ucx.ucp_rkey_pack(worker->context, handle, &packed, &size), "ucp_rkey_pack");
    if (!status) {
        status = fill_blob(key, packed, size);
        ucx.ucp_rkey_buffer_release(packed);
    }
    if (status)
        deregister_memory(worker, handle);
    else
        *result = handle;
    return status;
}

static bool worker_poll(void *worker)
{
    return ucx.ucp_worker_progress(((struct ucx_worker *)worker)->handle);
}

static tl_rdma_arm_result worker_arm(void *worker)
{
    ucs_status_t result = ucx.ucp_worker_arm(((struct ucx_worker *)worker)->handle);
    return result == UCS_OK         ? TL_RDMA_ARMED
           : result == UCS_ERR_BUSY ? TL_RDMA_BUSY
                                    : TL_RDMA_POLLED;
}

struct ucx_endpoint {
    ucp_ep_h handle;
    size_t references; /* its batches, and the core until it disconnects */
    bool is_closing;
    ucs_status_t failure;
};

static void endpoint_failed(void *endpoint, ucp_ep_h handle, ucs_status_t result)
{
    (void)handle;
    ((struct ucx_endpoint *)endpoint)->failure = result;
}

static tl_status endpoint_connect(void *worker, const void *address, size_t size, void **result)
{
    if (!size)
        return FAIL(TL_ERR_PROTOCOL, "its address is empty");
    struct ucx_endpoint *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint)
        return FAIL_NO_MEMORY("an endpoint");
    endpoint->references = 1;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = address,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {endpoint_failed, endpoint}};
    ucs_status_t status =
        ucx.ucp_ep_create(((struct ucx_worker *)worker)->handle, &params, &endpoint->handle);
    if (status) {
        free(endpoint);
        return FAIL(TL_ERR_UNREACHABLE, "ucp_ep_create: %s", ucx.ucs_status_string(status));
    }
    *result = endpoint;
    return TL_OK;
}

static void endpoint_release(struct ucx_endpoint *endpoint)
{
    if (!--endpoint->references)
        free(endpoint);
}

/* With its send queue full, UCX cancels nothing until the NIC has given up on the peer. */
static void endpoint_disconnect(void *argument)
{
    struct ucx_endpoint *endpoint = argument;
    endpoint->is_closing = true;
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucx.ucp_ep_close_nbx(endpoint->handle, &forced);
    if (UCS_PTR_IS_PTR(request))
        ucx.ucp_request_free(request);
    endpoint_release(endpoint);
}

static tl_status endpoint_import_key(void *endpoint, const void *bytes, size_t size, void **key)
{
    if (size < sizeof(uint64_t))
        return FAIL(TL_ERR_PROTOCOL, "its key is cut short");
    ucs_status_t status =
        ucx.ucp_ep_rkey_unpack(((struct ucx_endpoint *)endpoint)->handle, bytes, (ucp_rkey_h *)key);
    return status
               ? FAIL(TL_ERR_UNREACHABLE, "ucp_ep_rkey_unpack: %s", ucx.ucs_status_string(status))
               : TL_OK;
}

static void endpoint_drop_key(void *key)
{
    ucx.ucp_rkey_destroy(key);
}

static void complete_one(tl_rdma_batch *batch, ucs_status_t result)
{
    struct ucx_endpoint *endpoint = batch->own.endpoint;
    if (result && !batch->reason)
        batch->reason = ucx.ucs_status_string(result);
    if (--batch->own.outstanding)
        return;
    batch->status = !batch->reason         ? TL_OK
                    : endpoint->is_closing ? TL_ERR_CANCELLED
                                           : TL_ERR_DISCONNECTED;
    endpoint_release(endpoint);
}

static void request_ended(void *request, ucs_status_t result, void *batch)
{
    complete_one(batch, result);
    ucx.ucp_request_free(request);
}

/* Counts a request as outstanding, unless it has ended already. False if it failed. */
static bool track(tl_rdma_batch *batch, void *request)
{
    if (UCS_PTR_IS_ERR(request))
        batch->reason = ucx.ucs_status_string(UCS_PTR_STATUS(request));
    else if (request)
        batch->own.outstanding++;
    return !batch->reason;
}

/* A batch is its gets, or its puts and one flush: a put completes when its source is free, and only
 * the flush says that it has arrived. */
static void endpoint_post(void *argument, tl_rdma_batch *batch)
{
    struct ucx_endpoint *endpoint = argument;
    endpoint->references++;
    batch->own.endpoint = endpoint;
    batch->own.outstanding = 1; /* until every operation is issued */
    const ucp_request_param_t tracked = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                         UCP_OP_ATTR_FIELD_USER_DATA,
                                         .cb.send = request_ended,
                                         .user_data = batch};
    ucp_request_param_t each = tracked;
    each.op_attr_mask |=
        UCP_OP_ATTR_FIELD_MEMH | (batch->count > 1 ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0);
    bool is_ok = !endpoint->failure;
    for (size_t i = 0; i < batch->count && is_ok; i++) {
        const tl_rdma_operation *operation = &batch->operations[i];
        void *local = (void *)(uintptr_t)operation->local;
        each.memh = operation->registration;
        is_ok = track(batch, batch->is_write
                                 ? ucx.ucp_put_nbx(endpoint->handle, local, operation->size,
                                                   operation->remote, operation->key, &each)
                                 : ucx.ucp_get_nbx(endpoint->handle, local, operation->size,
                                                   operation->remote, operation->key, &each));
    }
    if (is_ok && batch->is_write)
        track(batch, ucx.ucp_ep_flush_nbx(endpoint->handle, &tracked));
    complete_one(batch, endpoint->failure);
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
    .import_key = endpoint_import_key,
    .drop_key = endpoint_drop_key,
    .post = endpoint_post,
    .poll = worker_poll,
    .arm = worker_arm,
};
