#include "sweep/store.h"

#include "platform/error.h"
#include "platform/util.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static size_t blocks_in(const struct plan *plan, struct step step)
{
    return plan_links(plan) * plan_link_streams(plan) * step.batch_size;
}

/* One that has to be made loses its name at once, so that nothing is left however we end. */
static tl_status open_named(struct sweep_store *store, const char *path, uint64_t size, int *fd)
{
    const struct sweep_options *options = store->options;
    bool reads = options->plan.of[OP_TYPE] == OP_READ;
    *fd = open(path, (reads ? O_RDONLY : O_RDWR) | O_CLOEXEC | O_NONBLOCK);
    bool is_new = *fd < 0 && errno == ENOENT;
    if (is_new)
        *fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (*fd < 0 || (is_new && unlink(path)) ||
        fcntl(*fd, F_SETFL, options->store.is_direct ? O_DIRECT : 0))
        return FAIL(TL_ERR_IO, "--filenames: cannot open '%s'%s: %m", path,
                    options->store.is_direct ? " for direct I/O" : "");
    if (reads && store->fd_count && store->holds_user_data == is_new)
        return FAIL(TL_ERR_INVALID, "--filenames: for a READ, all must exist or none; see '%s'",
                    path);
    store->holds_user_data = reads && !is_new;
    if (store->holds_user_data && options->plan.of[CHECKS])
        return FAIL(TL_ERR_INVALID,
                    "--check_consistency: checking a READ would overwrite '%s'; name a new file",
                    path);
    if (store->holds_user_data && lseek(*fd, 0, SEEK_END) < (off_t)size)
        return FAIL(TL_ERR_RANGE, "--filenames: this READ needs %" PRIu64 " bytes in '%s'", size,
                    path);
    return TL_OK;
}

static tl_status open_files(struct sweep_store *store)
{
    const struct sweep_options *options = store->options;
    struct step largest = plan_largest_step(&options->plan);
    uint64_t size =
        howmany(blocks_in(&options->plan, largest), options->file_count) * largest.block_size;
    const char *names = options->file_names;
    tl_status status = TL_OK;
    while (store->item_count < options->file_count && !status) {
        int fd = -1;
        if (names) {
            char path[PATH_MAX];
            names += strspn(names, " ");
            size_t length = strcspn(names, ",");
            snprintf(path, sizeof path, "%.*s", (int)length, names);
            names += length + (names[length] == ',');
            status = open_named(store, path, size, &fd);
        } else {
            status = storage_make_file(&options->store, &fd);
        }
        if (fd >= 0)
            store->fds[store->fd_count++] = fd;
        tl_region_info info = {0};
        if (!status)
            status = tl_store_register_fd(store->peer, fd, (int64_t)size, &info, sizeof info);
        store->items[store->item_count++] = info.id;
    }
    return status;
}

tl_status sweep_store_open(struct sweep_store *store, tl_agent *agent,
                           const struct sweep_options *options)
{
    const struct storage_target *target = &options->store;
    const struct plan *plan = &options->plan;
    store->options = options;
    size_t items =
        target->directory ? options->file_count : blocks_in(plan, plan_largest_step(plan));
    if (!(store->items = calloc(items, sizeof *store->items)))
        return FAIL_NO_MEMORY("files or objects");
    tl_status status =
        tl_store_open(agent, target->kind, target->options, target->option_count, &store->peer);
    return status || !target->directory ? status : open_files(store);
}

void sweep_store_close(struct sweep_store *store)
{
    tl_peer_release(store->peer);
    for (size_t i = 0; i < store->fd_count; i++)
        close(store->fds[i]);
    free(store->items);
}

/* A write replaces a whole object, so objects are registered anew at each size. */
tl_status sweep_store_begin_step(struct sweep_store *store, struct step step)
{
    if (store->fd_count)
        return TL_OK;
    while (store->item_count)
        tl_store_deregister(store->peer, store->items[--store->item_count]);
    char folder[TL_MAX_NAME + 1];
    snprintf(folder, sizeof folder, "%s/", store->options->group);
    store->item_count = blocks_in(&store->options->plan, step);
    return storage_register_objects(store->peer, folder, step.block_size, store->items,
                                    store->item_count);
}

struct block sweep_store_block(const struct sweep_store *store, struct step step, size_t number)
{
    return (struct block){store->items[number % store->item_count],
                          number / store->item_count * step.block_size};
}
