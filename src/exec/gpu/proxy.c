/* A view's host thread, which turns kernels' commands into transfers.
 *
 * It empties the ring into a queue for each peer, so that a frozen peer holds up no other. A queue
 * moves in waves: all its leading puts as one transfer, or its leading adds. So an add follows the
 * puts before it, whichever streams carried them.
 */
#include "exec/gpu/view.h"

#include <inttypes.h>

#define MAX_WAITING 65536 /* commands; past it, the ring fills and kernels wait */
#define WAVE_PUTS 4096
#define WAVE_ADDS 128
#define SPIN_TIME (200 * MICROSECOND)
#define LONGEST_NAP MILLISECOND

struct command_entry {
    struct command_entry *prev, *next;
    tl_proxy_command command;
    tl_transfer *transfer; /* in a wave: an add's own, or the first put's, for them all */
};

struct command_queue {
    struct command_queue *next;
    const struct view_peer *peer;
    struct command_entry *entries;
    size_t wave; /* how many of them are on their way */
    bool has_failed;
};

struct proxy {
    tl_view *view;
    pthread_t thread;
    atomic_bool is_stopping;
    tl_proxy_ring *ring;
    tl_proxy_progress *progress;
    uint64_t consumed;
    struct command_queue *queues;
    int peers;
    size_t waiting;
    uint64_t columns[WAVE_PUTS][4];
};

static struct command_queue *queue_for(struct proxy *proxy, const tl_proxy_command *command)
{
    const tl_view *view = proxy->view;
    if (command->element >= view->info.elements)
        return NULL;
    struct command_queue *queue;
    LL_SEARCH_SCALAR(proxy->queues, queue, peer, view->elements[command->element].peer);
    return queue;
}

static bool take_command(struct proxy *proxy)
{
    const tl_proxy_command *slot = &proxy->ring->commands[proxy->consumed % TL_PROXY_SLOTS];
    if (proxy->waiting == MAX_WAITING ||
        __atomic_load_n(&slot->sequence, __ATOMIC_ACQUIRE) != proxy->consumed + 1)
        return false;
    struct command_entry *entry = malloc(sizeof *entry);
    if (!entry)
        return false;
    *entry = (struct command_entry){.command = *slot};
    __atomic_store_n(&proxy->ring->consumed, ++proxy->consumed, __ATOMIC_RELEASE);
    struct command_queue *queue = queue_for(proxy, &entry->command);
    if (queue) {
        DL_APPEND(queue->entries, entry);
        proxy->waiting++;
    } else {
        free(entry);
    }
    return true;
}

/* Where a command goes, as an offset in its element's region. */
static tl_status locate(const struct proxy *proxy, const tl_proxy_command *command, uint64_t size,
                        uint64_t *key, uint64_t *offset)
{
    const struct view_element *element = &proxy->view->elements[command->element];
    *key = element->piece.key;
    *offset = element->offset + command->offset;
    if (!window_covers(&(struct window){0, element->piece.size}, command->offset, size))
        return FAIL(TL_ERR_RANGE, "a command reaches outside element %u", command->element);
    return TL_OK;
}

static tl_status make_add(const struct proxy *proxy, tl_peer *owner, struct command_entry *entry)
{
    const tl_proxy_command *command = &entry->command;
    tl_run run = {.size = sizeof(uint64_t), .count = 1};
    uint64_t key;
    tl_layout *word = NULL;
    tl_status status = locate(proxy, command, run.size, &key, &run.start);
    uint64_t address = proxy->view->elements[command->element].piece.address + command->offset;
    if (!status && address % run.size)
        status = FAIL(TL_ERR_INVALID, "a counter in element %u is not aligned", command->element);
    if (!status)
        status = tl_layout_create(owner, key, &run, 1, &word);
    if (!status)
        status = transfer_create_add(word, command->amount, &entry->transfer);
    tl_layout_release(word);
    return status;
}

static tl_status make_puts(struct proxy *proxy, tl_peer *owner, struct command_entry *first,
                           size_t count)
{
    enum { KEY, OFFSET, SOURCE, SIZE };
    tl_status status = TL_OK;
    const struct command_entry *entry = first;
    for (size_t i = 0; i < count && !status; i++, entry = entry->next) {
        uint64_t *row = proxy->columns[i];
        row[SOURCE] = entry->command.source;
        row[SIZE] = entry->command.amount;
        status = locate(proxy, &entry->command, row[SIZE], &row[KEY], &row[OFFSET]);
    }
    const uint64_t zero = 0, one = 1, *row = proxy->columns[0];
    ptrdiff_t step = sizeof *proxy->columns;
    tl_run_columns here = {{&zero}, {&row[SOURCE], step}, {&row[SIZE], step}, {&zero}, {&one}};
    tl_run_columns there = {{&row[KEY], step}, {&row[OFFSET], step}, here.size, {&zero}, {&one}};
    tl_layout *source = NULL, *destination = NULL;
    if (!status)
        status = tl_layout_from_columns(owner->dispatcher->self, &here, count, &source);
    if (!status)
        status = tl_layout_from_columns(owner, &there, count, &destination);
    if (!status)
        status = tl_transfer_create(source, destination, &first->transfer);
    tl_layout_release(source);
    tl_layout_release(destination);
    return status;
}

static tl_status start_wave(struct proxy *proxy, struct command_queue *queue)
{
    tl_peer *owner = queue->peer->owner;
    bool adds = queue->entries->command.operation == TL_PROXY_ADD;
    tl_status status = TL_OK;
    for (struct command_entry *entry = queue->entries;
         entry && (entry->command.operation == TL_PROXY_ADD) == adds && !status &&
         queue->wave < (adds ? WAVE_ADDS : WAVE_PUTS);
         entry = entry->next, queue->wave++) {
        if (adds && !(status = make_add(proxy, owner, entry)))
            status = tl_transfer_post(entry->transfer);
    }
    if (!adds && !(status = make_puts(proxy, owner, queue->entries, queue->wave)))
        status = tl_transfer_post(queue->entries->transfer);
    return status;
}

static void fail_queue(const struct proxy *proxy, struct command_queue *queue)
{
    queue->has_failed = true;
    log_write(&proxy->view->context->log, LOG_WARN, "a view can no longer reach '%s': %s",
              queue->peer->owner->name, tl_last_error());
}

static void end_first(struct proxy *proxy, struct command_queue *queue)
{
    struct command_entry *entry = queue->entries;
    tl_transfer_release(entry->transfer);
    tl_proxy_progress *progress = &proxy->progress[entry->command.element];
    if (queue->has_failed && !progress->failed)
        __atomic_store_n(&progress->failed, entry->command.sequence, __ATOMIC_RELEASE);
    __atomic_store_n(&progress->ended, entry->command.sequence, __ATOMIC_RELEASE);
    DL_DELETE(queue->entries, entry);
    free(entry);
    proxy->waiting--;
    queue->wave -= queue->wave > 0;
}

static bool advance(struct proxy *proxy, struct command_queue *queue)
{
    bool worked = false;
    for (; queue->entries; worked = true) {
        if (!queue->wave && !queue->has_failed && start_wave(proxy, queue))
            fail_queue(proxy, queue);
        tl_transfer *transfer = queue->has_failed ? NULL : queue->entries->transfer;
        tl_status status = transfer ? tl_transfer_wait(transfer, 0) : TL_OK;
        if (status == TL_PENDING)
            break;
        if (status)
            fail_queue(proxy, queue);
        end_first(proxy, queue);
    }
    return worked;
}

static void *run(void *argument)
{
    struct proxy *proxy = argument;
    for (int64_t last_active = clock_now(); !proxy->is_stopping;) {
        bool worked = false;
        while (take_command(proxy))
            worked = true;
        for (struct command_queue *queue = proxy->queues; queue; queue = queue->next)
            worked |= advance(proxy, queue);
        int64_t idle_time = worked ? 0 : clock_now() - last_active;
        struct timespec nap = clock_timespec(MIN(idle_time / 8, LONGEST_NAP));
        if (worked)
            last_active = clock_now();
        else if (idle_time < SPIN_TIME)
            sched_yield();
        else
            nanosleep(&nap, NULL);
    }
    return NULL;
}

static void destroy(struct proxy *proxy)
{
    struct command_queue *queue, *next;
    LL_FOREACH_SAFE(proxy->queues, queue, next)
    {
        queue->has_failed = true;
        while (queue->entries)
            end_first(proxy, queue);
        free(queue);
    }
    jobs_set_aside(proxy->view->gpus, proxy->view->info.gpu, -proxy->peers);
    if (proxy->ring)
        device_free_pinned(proxy->view->info.gpu, proxy->ring);
    free(proxy);
}

tl_status proxy_start(tl_view *view, tl_device_view *shared)
{
    struct proxy *proxy = calloc(1, sizeof *proxy);
    if (!proxy)
        return FAIL_NO_MEMORY("a view's proxy");
    proxy->view = view;
    size_t size = sizeof *proxy->ring + view->info.elements * sizeof *proxy->progress;
    void *pinned;
    tl_status status = device_alloc_pinned(view->info.gpu, size, &pinned);
    if (!status) {
        shared->ring = proxy->ring = memset(pinned, 0, size);
        shared->progress = proxy->progress = (tl_proxy_progress *)(proxy->ring + 1);
    }
    for (const struct view_peer *peer = view->peers; peer && !status; peer = peer->next) {
        struct command_queue *queue = calloc(1, sizeof *queue);
        if (queue) {
            queue->peer = peer;
            LL_PREPEND(proxy->queues, queue);
            proxy->peers += peer->is_proxied;
        } else {
            status = FAIL_NO_MEMORY("a view's proxy");
        }
    }
    jobs_set_aside(view->gpus, view->info.gpu, proxy->peers);
    if (!status)
        status = system_start_thread(&proxy->thread, &view->context->progress.cores, run, proxy);
    if (status)
        destroy(proxy);
    else
        view->proxy = proxy;
    return status;
}

void proxy_stop(struct proxy *proxy)
{
    proxy->is_stopping = true;
    pthread_join(proxy->thread, NULL);
    destroy(proxy);
}
