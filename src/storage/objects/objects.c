/* The objects plugin: S3 and Azure Blob Storage as stores.
 *
 * Each extent is one request. A draft of one part is a plain upload, which the server publishes
 * only if all of it arrives.
 */
#include "aws_library.h"
#include "pool.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/random.h>

#define MIN_SILENCE_TIMEOUT (100 * MILLISECOND)
#define MAX_SILENCE_TIMEOUT (60 * SECOND)
#define CONTAINER_TRUST (10 * SECOND)
/* A request that has had no answer for this long is taken to be lost. */
#define MAX_UNACKNOWLEDGED_TIME (300 * SECOND)

static void store_close(void *handle)
{
    struct store *store = handle;
    pool_destroy(&store->pool);
    credentials_close(store->credentials);
    if (store->service->close)
        store->service->close(store);
    route_free(&store->first_route);
    if (store->moved_route)
        route_free(store->moved_route);
    free(store->moved_route);
    network_free(&store->network);
    free(store);
}

static tl_status store_open(const char *kind, const tl_option *options, size_t option_count,
                            int64_t stall_timeout, tl_store_traits *traits, void **handle)
{
    const struct service *service = strcasecmp(kind, "s3") ? &azure_service : &s3_service;
    if (strcasecmp(kind, service->kind) != 0)
        return FAIL(TL_ERR_UNSUPPORTED, "'%s' is not s3 or azure", kind);
    tl_status status = http_global_init();
    if (status)
        return status;
    aws_library_init();

    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY("a store");
    store->service = service;
    pool_init(&store->pool);
    /* A third of the stall timeout leaves room for a retry that waits twice as long. */
    store->network.silence_timeout =
        stall_timeout > 0 ? MAX(MIN_SILENCE_TIMEOUT, MIN(stall_timeout / 3, MAX_SILENCE_TIMEOUT))
                          : MAX_SILENCE_TIMEOUT;
    status = service->configure(store, options, option_count);
    const struct address *address = &store->first_route.address;
    if (!status && address->path.is_broken)
        status = FAIL_NO_MEMORY("a store");
    if (status) {
        store_close(store);
        return status;
    }
    *traits = (tl_store_traits){.workers = store->connections,
                                .batch_extents = 1,
                                .batch_bytes = store->part_size,
                                .most_parts = service->most_parts,
                                .needs_connection = true};
    memcpy(traits->name, store->name, sizeof traits->name);
    snprintf(traits->detail, sizeof traits->detail, "%s://%s, on up to %u connections",
             address->is_secure ? "https" : "http", address->host.data, store->connections);
    *handle = store;
    return TL_OK;
}

static tl_status check_key(const struct store *store, const char *key)
{
    /* An empty key would address the bucket itself. */
    if (!*key || strlen(key) > MAX_KEY)
        return FAIL_OBJECT(TL_ERR_INVALID, store, key, "a key has 1 to %d bytes", MAX_KEY);
    return store->service->check_key ? store->service->check_key(store, key) : TL_OK;
}

static tl_status open_item(void *handle, tl_item *spec, void **item)
{
    struct store *store = handle;
    if (spec->fd >= 0)
        return FAIL(TL_ERR_INVALID, "%s holds objects, which have no descriptors", store->name);
    tl_status status = check_key(store, spec->name);
    if (status)
        return status;
    const char *server = store->first_route.address.host.data + store->first_route.bucket_in_host;
    size_t prefix = strlen(server) + strlen(store->name) + 2,
           size = prefix + strlen(spec->name) + 1;
    struct object *object = malloc(sizeof *object + size);
    if (!object)
        return FAIL_NO_MEMORY("an object");
    object->store = store;
    snprintf(object->target, size, "%s %s/%s", server, store->name, spec->name);
    object->key = object->target + prefix;
    if (spec->flags & (TL_ITEM_WRITE | TL_ITEM_CREATE | TL_ITEM_ATOMIC)) {
        spec->flags |= TL_ITEM_ATOMIC;
        spec->target = object->target;
    }
    *item = object;
    return TL_OK;
}

static tl_status start_worker(void *store, void **context)
{
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker)
        return FAIL_NO_MEMORY("a connection");
    worker->store = store;
    *context = worker;
    return TL_OK;
}

/* S3's answer to a HEAD has no body, so a missing bucket looks like a missing key, and a refusal
 * has no reason. A GET of one byte has both. */
static tl_status probe_with_get(struct worker *worker, tl_job *job, const char *key)
{
    struct request request = {.method = "GET", .key = key, .range = "bytes=0-0"};
    tl_status status = request_run(worker, job, &request);
    if (status && status != TL_ERR_NOT_FOUND && worker->reply.status != 416)
        return status;
    worker->store->container_trusted_until = clock_now() + CONTAINER_TRUST;
    return TL_OK;
}

static tl_status ask_size(struct worker *worker, tl_job *job, const char *key, int64_t *size)
{
    struct request request = {.method = "HEAD", .key = key};
    tl_status status = request_run(worker, job, &request);
    *size = status ? -1 : worker->reply.length;
    if (!status && *size < 0)
        return FAIL_OBJECT(TL_ERR_IO, worker->store, key, "the server did not state its size");
    return status == TL_ERR_NOT_FOUND ? TL_OK : status;
}

static tl_status query(void *context, tl_job *job, const char *key, int64_t *size)
{
    struct worker *worker = context;
    const struct reply *reply = &worker->reply;
    TRY(check_key(worker->store, key));
    tl_status status = ask_size(worker, job, key, size);
    if (!status || *reply->code || reply->status / 100 != 4 || reply->status == 429)
        return status;
    if (reply->status == 404)
        return clock_now() < worker->store->container_trusted_until
                   ? TL_OK
                   : probe_with_get(worker, job, key);
    /* The GET's reason may have led to a remedy, such as a new credential. */
    TRY(probe_with_get(worker, job, key));
    status = ask_size(worker, job, key, size);
    return status && reply->status == 404 ? TL_OK : status;
}

static tl_status read_extent(void *context, tl_job *job, tl_extent *extent, size_t count)
{
    (void)count; /* `batch_extents` is 1 */
    struct worker *worker = context;
    const struct object *object = extent->item;
    struct request request = {.method = "GET", .key = object->key, .download = extent};
    /* Only a whole object has a checksum. */
    if (worker->store->read_checksums && !extent->offset)
        request.checksum = (struct field){"x-amz-checksum-mode", "ENABLED"};
    tl_status status = request_run(worker, job, &request);
    if (status || !*worker->reply.tag)
        return status;
    status = job->note_version(job, object, worker->reply.tag);
    if (status == TL_ERR_STALE)
        return FAIL_OBJECT(TL_ERR_IO, object->store, object->key,
                           "it was replaced while it was being read");
    return status ? FAIL_NO_MEMORY("an object's version") : TL_OK;
}

static tl_status write_extent(void *context, tl_job *job, tl_extent *extent, size_t count)
{
    (void)count;
    struct draft *draft = extent->draft;
    const struct service *service = draft->object->store->service;
    if (draft->part_count > 1)
        return service->put_part(context, job, draft, extent->offset / draft->part_size, extent);
    struct request request = {"PUT", draft->object->key, .header = service->put_header,
                              .upload = extent, .publishes = draft};
    if (draft->object->store->write_checksums)
        request.checksum.name = CRC32C_HEADER;
    return request_run(context, job, &request);
}

static tl_status begin(void *context, tl_job *job, void *item, uint64_t size, uint64_t part_size,
                       void **handle)
{
    const struct object *object = item;
    const struct service *service = object->store->service;
    uint64_t part_count = size > part_size ? (size - 1) / part_size + 1 : 1;
    if (MIN(size, part_size) > service->max_part_size || part_count > service->most_parts)
        return FAIL_OBJECT(TL_ERR_LIMIT, object->store, object->key,
                           "%" PRIu64 " bytes are more than one object can hold", size);
    uint8_t id[DRAFT_ID_BYTES] = {0};
    if (part_count > 1 && getrandom(id, sizeof id, 0) != sizeof id)
        return FAIL(TL_ERR_SYSTEM, "cannot get random bytes: %m");
    struct draft *draft = calloc(1, sizeof *draft + part_count * sizeof *draft->parts);
    if (!draft)
        return FAIL_NO_MEMORY("an upload");
    draft->object = object;
    draft->part_size = part_size;
    draft->part_count = part_count;
    hex_encode(id, sizeof id, draft->id);
    tl_status status =
        part_count > 1 && service->begin ? service->begin(context, job, draft) : TL_OK;
    if (status)
        free(draft);
    else
        *handle = draft;
    return status;
}

static tl_status commit(void *context, tl_job *job, void *handle)
{
    struct draft *draft = handle;
    const struct service *service = draft->object->store->service;
    tl_status status = draft->part_count > 1 ? service->commit(context, job, draft) : TL_OK;
    draft->is_committed = !status;
    return status;
}

/* Aborts an upload in parts that was not committed, once. True if that has dropped its parts. */
static bool abandon(struct worker *worker, struct draft *draft)
{
    const struct service *service = worker->store->service;
    if (draft->part_count == 1 || draft->is_committed || draft->is_aborted || !service->abort)
        return false;
    draft->is_aborted = true;
    return service->abort(worker, draft);
}

static void settle(void *context, tl_job *job, void *handle)
{
    struct draft *draft = handle;
    struct store *store = draft->object->store;
    bool is_spent = draft->part_count > 1 && draft->is_committed && store->service->commits_once;
    bool is_harmless = is_spent || abandon(context, draft);
    http_settle(store, job, draft, is_harmless ? 0 : clock_now() + MAX_UNACKNOWLEDGED_TIME);
}

static void end(void *context, void *handle)
{
    struct draft *draft = handle;
    abandon(context, draft);
    for (uint64_t i = 0; i < draft->part_count; i++)
        free(draft->parts[i].tag);
    free(draft);
}

TL_PLUGIN_EXPORT const tl_store_backend tl_objects_plugin = {
    .plugin = {sizeof(tl_store_backend), tl_last_error},
    .open = store_open,
    .close = store_close,
    .open_item = open_item,
    .close_item = free,
    .start_worker = start_worker,
    .stop_worker = free,
    .query = query,
    .read = read_extent,
    .write = write_extent,
    .begin = begin,
    .commit = commit,
    .end = end,
    .settle = settle,
};
