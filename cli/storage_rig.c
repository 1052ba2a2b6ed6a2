#include "storage_rig.h"

#include "platform/error.h"
#include "platform/pages.h"
#include "platform/util.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#define OBJECT_PREFIX "towline-bench/"

tl_status storage_make_file(const struct storage_target *target, int *fd)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/towline-bench-XXXXXX", target->directory);
    *fd = mkostemp(path, O_CLOEXEC);
    if (*fd < 0 || unlink(path) || (target->is_direct && fcntl(*fd, F_SETFL, O_DIRECT)))
        return FAIL(TL_ERR_IO, "cannot make a file%s in '%s': %m",
                    target->is_direct ? " for direct I/O" : "", target->directory);
    return TL_OK;
}

/* It is filled first, so that no round pays for allocating its blocks. */
static tl_status make_file(struct storage_rig *rig)
{
    size_t size = rig->side.pool.size, whole_pages = size - size % page_size();
    tl_status status = storage_make_file(rig->target, &rig->fd);
    if (status)
        return status;
    if (!write_exactly(rig->fd, rig->side.pool.bytes, whole_pages) ||
        ftruncate(rig->fd, (off_t)size) || fsync(rig->fd))
        return FAIL(TL_ERR_IO, "cannot fill a file in '%s': %m", rig->target->directory);
    tl_region_info info = {0};
    status = tl_store_register_fd(rig->store, rig->fd, TL_ITEM_SIZE, &info, sizeof info);
    rig->file = info.id;
    return status;
}

tl_status storage_rig_open(struct storage_rig *rig, const struct storage_target *target,
                           uint64_t pool_size)
{
    *rig = (struct storage_rig){.target = target, .fd = -1};
    if (!target->directory && !strcasecmp(target->kind, "file"))
        return FAIL(TL_ERR_INVALID, "--store is for objects; for files, give --dir");
    tl_status status =
        side_create(&rig->side, &(struct side_plan){paths, pool_size, .is_local = true});
    if (!status)
        status = tl_store_open(rig->side.agent, target->kind, target->options, target->option_count,
                               &rig->store);
    if (!status)
        status = pool_create(&rig->source, pool_size, PARTNER_SEED, false);
    if (!status)
        status = tl_register(rig->side.agent, rig->source.bytes, pool_size, TL_REGION_READ_ONLY,
                             NULL, &rig->source_region);
    return status || !target->directory ? status : make_file(rig);
}

void storage_rig_close(struct storage_rig *rig)
{
    tl_peer_release(rig->store);
    side_destroy(&rig->side);
    pool_destroy(&rig->source);
    if (rig->fd >= 0)
        close(rig->fd);
}

static tl_status drawn_blocks(tl_peer *owner, tl_region_id region, tl_run run,
                              const uint32_t *numbers, size_t count, tl_layout **blocks)
{
    tl_layout *all = NULL;
    tl_status status = tl_layout_create(owner, region, &run, 1, &all);
    if (!status)
        status = tl_layout_select(all, numbers, count, TL_UINT32, blocks);
    tl_layout_release(all);
    return status;
}

tl_status storage_register_objects(tl_peer *store, const char *folder, uint64_t size,
                                   tl_region_id *ids, size_t count)
{
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++) {
        char key[2 * TL_MAX_NAME];
        tl_region_info info = {0};
        snprintf(key, sizeof key, OBJECT_PREFIX "%s%zu", folder, i);
        status = tl_store_register(store, key, TL_ITEM_WRITE, (int64_t)size, &info, sizeof info);
        ids[i] = info.id;
    }
    return status;
}

static tl_status object_blocks(tl_peer *store, uint64_t size, tl_region_id *ids, size_t count,
                               tl_layout **blocks)
{
    tl_status status = storage_register_objects(store, "", size, ids, count);
    uint64_t zero = 0, one = 1;
    tl_run_columns columns = {{ids, sizeof *ids}, {&zero}, {&size}, {&zero}, {&one}};
    return status ? status : tl_layout_from_columns(store, &columns, count, blocks);
}

static tl_status move_timed(tl_layout *from, tl_layout *to, int64_t *time)
{
    int64_t start = clock_now();
    tl_status status = move_layouts(from, to);
    *time = clock_now() - start;
    return status;
}

static tl_status settle(struct storage_rig *rig, const struct shape *shape, struct draw *draw,
                        tl_status status)
{
    if (!status && !draw_settle(draw, shape, &rig->side.pool, PARTNER_SEED))
        status = FAIL(TL_ERR_IO, "%s gave back WRONG BYTES", rig->target->name);
    draw_destroy(draw);
    return status;
}

tl_status storage_rig_round(struct storage_rig *rig, const struct shape *shape, uint64_t seed,
                            struct storage_times *times)
{
    struct draw draw;
    tl_status status = draw_create(&draw, shape, rig->source.size, seed);
    if (status)
        return status;
    tl_peer *self = tl_agent_self(rig->side.agent);
    tl_run run = shape_run(shape, rig->source.size);
    tl_layout *source = NULL, *stored = NULL, *destination = NULL;
    tl_region_id *objects = calloc(draw.count, sizeof *objects);
    if (!objects)
        status = FAIL_NO_MEMORY("objects");
    else if (rig->fd < 0)
        status = object_blocks(rig->store, shape->block_size, objects, draw.count, &stored);
    else
        status = drawn_blocks(rig->store, rig->file, run, draw.destination, draw.count, &stored);
    if (!status)
        status = drawn_blocks(self, rig->source_region, run, draw.source, draw.count, &source);
    if (!status)
        status =
            drawn_blocks(self, rig->side.region, run, draw.destination, draw.count, &destination);
    if (!status)
        status = move_timed(source, stored, &times->write);
    if (!status)
        status = move_timed(stored, destination, &times->read);
    for (size_t i = 0; objects && i < draw.count && objects[i]; i++)
        tl_store_deregister(rig->store, objects[i]);
    free(objects);
    tl_layout_release(source);
    tl_layout_release(stored);
    tl_layout_release(destination);
    return settle(rig, shape, &draw, status);
}

tl_status storage_rig_plain_round(struct storage_rig *rig, const struct shape *shape, uint64_t seed,
                                  struct storage_times *times)
{
    struct draw draw;
    tl_status status = draw_create(&draw, shape, rig->source.size, seed);
    if (status)
        return status;
    size_t size = shape->block_size;
    bool whole = true;
    int64_t start = clock_now();
    for (size_t i = 0; i < draw.count; i++)
        whole &= pwrite(rig->fd, rig->source.bytes + draw.source[i] * size, size,
                        (off_t)(draw.destination[i] * size)) == (ssize_t)size;
    times->write = clock_now() - start;
    for (size_t i = 0; i < draw.count; i++)
        whole &= pread(rig->fd, rig->side.pool.bytes + draw.destination[i] * size, size,
                       (off_t)(draw.destination[i] * size)) == (ssize_t)size;
    times->read = clock_now() - start - times->write;
    return settle(rig, shape, &draw, whole ? TL_OK : FAIL(TL_ERR_IO, "pwrite or pread failed: %m"));
}
