/* A whole kind of store, added from outside the library: items that live in memory for as long as
 * they are registered. tests/c/stores/added_kind.c loads it. */
#include <stdlib.h>
#include <string.h>
#include <towline/store.h>

static const char *last_error(void)
{
    return "an item in RAM needs a size, and that much memory";
}

static tl_status open_store(const char *kind, const tl_option *options, size_t option_count,
                            int64_t stall_timeout, tl_store_traits *traits, void **store)
{
    *traits = (tl_store_traits){"ram", .workers = 2, .batch_extents = 64, .batch_bytes = 1 << 16};
    *store = NULL;
    return TL_OK;
}

static tl_status open_item(void *store, tl_item *spec, void **item)
{
    *item = spec->size > 0 ? calloc(1, (size_t)spec->size) : NULL;
    return *item ? TL_OK : TL_ERR_IO;
}

static tl_status start_worker(void *store, void **worker)
{
    *worker = NULL;
    return TL_OK;
}

static tl_status move(tl_job *job, const tl_extent *extents, size_t count, bool writes)
{
    if (!job->enter(job))
        return TL_ERR_CANCELLED;
    for (const tl_extent *extent = extents; extent < extents + count; extent++) {
        char *next = (char *)extent->item + extent->offset;
        for (size_t i = 0; i < extent->part_count; next += extent->parts[i++].iov_len) {
            struct iovec part = extent->parts[i];
            memcpy(writes ? next : part.iov_base, writes ? part.iov_base : next, part.iov_len);
        }
    }
    job->leave(job);
    return TL_OK;
}

static tl_status read_extents(void *worker, tl_job *job, tl_extent *extents, size_t count)
{
    return move(job, extents, count, false);
}

static tl_status write_extents(void *worker, tl_job *job, tl_extent *extents, size_t count)
{
    return move(job, extents, count, true);
}

TL_PLUGIN_EXPORT const tl_store_backend tl_store_ram_plugin = {
    {sizeof(tl_store_backend), last_error},
    .open = open_store,
    .close = free,
    .open_item = open_item,
    .close_item = free,
    .start_worker = start_worker,
    .stop_worker = free,
    .read = read_extents,
    .write = write_extents,
    .kind = "ram"};
