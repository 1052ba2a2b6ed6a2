#include "runner/store.h"

#include "platform/error.h"
#include "platform/pages.h"
#include "runner/partner.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OBJECT_PREFIX "towline-bench/"

static tl_status open_nameless(const struct store_spec *spec, int *fd)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/towline-bench-XXXXXX", spec->directory);
    *fd = mkostemp(path, O_CLOEXEC);
    if (*fd < 0 || unlink(path) || (spec->is_direct && fcntl(*fd, F_SETFL, O_DIRECT)))
        return FAIL(TL_ERR_IO, "cannot make a file%s in '%s': %m",
                    spec->is_direct ? " for direct I/O" : "", spec->directory);
    return TL_OK;
}

/* Opens the next file of the list `names`. A file that has to be made is unlinked at once, so that
 * nothing is left however the program ends. */
static tl_status open_named(struct bench_store *store, const struct plan *plan, const char **names,
                            uint64_t size, int *fd)
{
    char path[PATH_MAX];
    *names += strspn(*names, " ");
    size_t length = strcspn(*names, ",");
    snprintf(path, sizeof path, "%.*s", (int)length, *names);
    *names += length + ((*names)[length] == ',');

    bool reads = plan->operation == OP_READ, is_direct = store->spec.is_direct;
    *fd = open(path, (reads ? O_RDONLY : O_RDWR) | O_CLOEXEC | O_NONBLOCK);
    bool is_new = *fd < 0 && errno == ENOENT;
    if (is_new)
        *fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (*fd < 0 || (is_new && unlink(path)) || fcntl(*fd, F_SETFL, is_direct ? O_DIRECT : 0))
        return FAIL(TL_ERR_IO, "--filenames: cannot open '%s'%s: %m", path,
                    is_direct ? " for direct I/O" : "");
    if (!reads && !store->spec.may_overwrite && lseek(*fd, 0, SEEK_END) > 0)
        return FAIL(TL_ERR_DENIED,
                    "--filenames: the default WRITE would overwrite '%s'; give --op_type WRITE to "
                    "allow that, or --op_type READ",
                    path);
    if (reads && store->fd_count && store->holds_user_data == is_new)
        return FAIL(TL_ERR_INVALID, "--filenames: for a READ, all must exist or none; see '%s'",
                    path);
    store->holds_user_data = reads && !is_new;
    if (store->holds_user_data && plan->checks)
        return FAIL(TL_ERR_INVALID,
                    "--check_consistency: checking a READ would overwrite '%s'; name a new file",
                    path);
    if (store->holds_user_data && lseek(*fd, 0, SEEK_END) < (off_t)size)
        return FAIL(TL_ERR_RANGE, "--filenames: this READ needs %" PRIu64 " bytes in '%s'", size,
                    path);
    return TL_OK;
}

static tl_status make_items(struct pool *pool, size_t count)
{
    while (pool->item_count)
        tl_store_deregister(pool->owner, pool->items[--pool->item_count]);
    free(pool->items);
    pool->items = calloc(count, sizeof *pool->items);
    return pool->items ? TL_OK : FAIL_NO_MEMORY("files or objects");
}

tl_status bench_store_open(struct bench_store *store, tl_agent *agent, const struct plan *plan,
                           uint64_t file_size, const char *contents)
{
    const struct store_spec *spec = &store->spec;
    const char *names = spec->file_names;
    struct pool *pool = &store->pool;
    tl_status status =
        tl_store_open(agent, spec->kind, spec->options, spec->option_count, &pool->owner);
    if (status || !spec->directory || (status = make_items(pool, spec->file_count)))
        return status;
    while (pool->item_count < spec->file_count && !status) {
        int fd = -1;
        status = names ? open_named(store, plan, &names, file_size, &fd) : open_nameless(spec, &fd);
        if (fd >= 0)
            store->fds[store->fd_count++] = fd;
        if (!status && contents &&
            (!write_exactly(fd, contents, file_size - file_size % page_size()) ||
             ftruncate(fd, (off_t)file_size) || fsync(fd)))
            status = FAIL(TL_ERR_IO, "cannot fill a file in '%s': %m", spec->directory);
        tl_region_info info = {0};
        if (!status)
            status = tl_store_register_fd(pool->owner, fd, (int64_t)file_size, &info, sizeof info);
        pool->items[pool->item_count++] = info.id;
    }
    pool->region = pool->items[0];
    return status;
}

tl_status bench_store_register_objects(struct bench_store *store, const char *group, uint64_t size,
                                       size_t count)
{
    struct pool *pool = &store->pool;
    if (!pool->owner || store->spec.directory)
        return TL_OK;
    tl_status status = make_items(pool, count);
    while (pool->item_count < count && !status) {
        char key[2 * TL_MAX_NAME];
        tl_region_info info = {0};
        snprintf(key, sizeof key, OBJECT_PREFIX "%s%s%zu", group ?: "", group ? "/" : "",
                 pool->item_count);
        status =
            tl_store_register(pool->owner, key, TL_ITEM_WRITE, (int64_t)size, &info, sizeof info);
        pool->items[pool->item_count++] = info.id;
    }
    return status;
}

void bench_store_close(struct bench_store *store)
{
    tl_peer_release(store->pool.owner);
    for (size_t i = 0; i < store->fd_count; i++)
        close(store->fds[i]);
    free(store->pool.items);
}
