/* Schedules a store's workers, so that work waits only for work of its own kind.
 *
 * Each disk has `traits.workers` slots, and a queue for each kind of work. A free slot goes to the
 * queue with the fewest calls in flight. A queue with no call in flight may always start one,
 * because a call may sync a file or move megabytes before it frees its slot.
 */
#include "exec/store/store.h"

/* Stuck calls included, so that a hung disk leaves threads for the others. */
#define MOST_WORKERS_OF_DISK (MAX_WORKERS / 2)
#define MOST_ACCESSES 384 /* 15 MiB */

void disk_add(struct store *store, struct disk *disk, uint64_t id)
{
    *disk = (struct disk){.id = id, .has_progressed = true};
    for (size_t kind = 0; kind < QUEUE_KINDS; kind++)
        disk->queues[kind] = (struct store_queue){.disk = disk, .kind = (enum queue_kind)kind};
    LL_APPEND(store->disks, disk);
}

struct disk *disk_find(struct store *store, uint64_t id)
{
    struct disk *disk;
    LL_SEARCH_SCALAR(store->disks, disk, id, id);
    if (!disk && (disk = malloc(sizeof *disk)))
        disk_add(store, disk, id);
    return disk;
}

/* NULL if the transfer's next block names no item. */
static const struct item *next_item(const struct store *store, const tl_transfer *transfer)
{
    const tl_layout *remote = transfer->remote;
    if (transfer->remote_cursor.block == remote->blocks)
        return NULL;
    const struct run *run = remote->table.runs;
    uint64_t key = layout_block(remote, transfer->remote_cursor.block, &run).key;
    const struct region *region = region_by_key(store->peer->regions, key);
    return region ? region->item : NULL;
}

void store_enqueue(struct store *store, tl_transfer *transfer, bool spans_disks)
{
    const struct item *item = next_item(store, transfer);
    struct disk *disk = item && !spans_disks ? item->disk : &store->any_disk;
    unsigned kind = transfer->kind == TRANSFER_READ ? QUEUE_READS
                    : item && item->is_durable      ? QUEUE_DURABLE_WRITES
                                                    : QUEUE_WRITES;
    transfer_enqueue(transfer, &disk->queues[kind + transfer_is_bulk(transfer)].transfers,
                     transfer->info.bytes);
}

struct query *store_next_query(const struct store *store)
{
    struct query *query;
    DL_FOREACH (store->queries, query) {
        if (query->asked < query->count)
            break;
    }
    return query;
}

/* Unacknowledged drafts come last, because each occupies a worker for a long time. */
struct draft *store_finished_draft(const struct store *store)
{
    struct draft *draft, *unacknowledged = NULL;
    DL_FOREACH (store->drafts, draft) {
        if (draft->transfer || draft->workers)
            continue;
        if (!draft->is_unacknowledged)
            return draft;
        unacknowledged = draft;
    }
    return unacknowledged;
}

static bool has_work(const struct store *store, const struct store_queue *queue)
{
    if (queue->kind < QUEUE_QUERIES)
        return queue->transfers;
    if (queue->disk != &store->any_disk)
        return false;
    return queue->kind == QUEUE_QUERIES ? !!store_next_query(store) : !!store_finished_draft(store);
}

static bool has_slot(const struct store *store, const struct store_queue *queue)
{
    const struct disk *disk = queue->disk;
    if (disk->workers >= MOST_WORKERS_OF_DISK && queue->workers)
        return false;
    if (!queue->calls)
        return true;
    /* Tiny pieces make long lists, so fewer workers take them. */
    size_t most_accesses = (store->stuck_workers ? 2 : 1) * (size_t)MOST_ACCESSES;
    return disk->calls < store->traits.workers &&
           (!queue->transfers || store->access_count < most_accesses);
}

static bool comes_before(const struct store_queue *one, const struct store_queue *other)
{
    return one->calls != other->calls ? one->calls < other->calls
                                      : one->last_turn < other->last_turn;
}

struct store_queue *store_next_queue(const struct store *store)
{
    struct store_queue *best = NULL;
    for (struct disk *disk = store->disks; disk; disk = disk->next) {
        for (struct store_queue *queue = disk->queues; queue < disk->queues + QUEUE_KINDS;
             queue++) {
            if (has_work(store, queue) && has_slot(store, queue) &&
                (!best || comes_before(queue, best)))
                best = queue;
        }
    }
    return best;
}

tl_transfer *disk_first_queued(const struct disk *disk)
{
    for (size_t kind = 0; kind < QUEUE_QUERIES; kind++) {
        if (disk->queues[kind].transfers)
            return disk->queues[kind].transfers;
    }
    return NULL;
}

void worker_count_call(const struct store_worker *worker, int change)
{
    if (worker->queue) {
        worker->queue->calls += (unsigned)change;
        worker->queue->disk->calls += (unsigned)change;
    }
}

static void count_worker(const struct store_worker *worker, int change)
{
    worker_count_call(worker, change);
    worker->queue->workers += (unsigned)change;
    worker->queue->disk->workers += (unsigned)change;
    worker->store->busy_workers += (unsigned)change;
}

void worker_take_slot(struct store_worker *worker, struct store_queue *queue)
{
    worker->queue = queue;
    queue->last_turn = ++worker->store->turns;
    count_worker(worker, 1);
}

void worker_leave_slot(struct store_worker *worker)
{
    worker_set_stuck(worker, false);
    count_worker(worker, -1);
    worker->queue = NULL;
}
