/* The file store's table, options and workers. */
#include "storage/file/file.h"

#include "memory/device/device.h"
#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/option_table.h"
#include "platform/text.h"
#include "platform/util.h"

#include <stdio.h>
#include <stdlib.h>

#define RING_DEPTH 64
#define RING_RETRY SECOND

enum engine { ENGINE_AUTO, ENGINE_URING, ENGINE_THREADS };

struct settings {
    enum engine engine;
    unsigned threads;
    bool gpudirect;
};

#define FIELD(member) OPTION_FIELD(struct settings, member)

static const char *const engines[] = {"auto", "uring", "threads", NULL};

static const struct option_spec specs[] = {
    {"engine", NULL, FIELD(engine), OPTION_CHOICE, .choices = engines},
    {"threads", NULL, FIELD(threads), OPTION_INTEGER, 1, 256},
    {"gpudirect", NULL, FIELD(gpudirect), OPTION_SWITCH},
};

static const struct option_table table = {specs, COUNT_OF(specs), "a file store"};

static tl_status ring_open(const tl_uring *uring, unsigned depth, void **ring)
{
    fd_delay_forks();
    tl_status status = plugin_result(&uring->plugin, uring->open(depth, ring));
    if (!status && !fd_adopt(uring->descriptor(*ring))) {
        uring->close(*ring);
        status = FAIL_NO_MEMORY("an io_uring");
    }
    fd_allow_forks();
    return status;
}

static void ring_close(const tl_uring *uring, void *ring)
{
    fd_delay_forks();
    fd_disown(uring->descriptor(ring));
    uring->close(ring);
    fd_allow_forks();
}

/* A ring only adds speed, so a worker does without one that it cannot have, as under a low limit on
 * locked memory, and leaves the last descriptors to work that needs them. */
bool worker_has_ring(struct file_worker *worker)
{
    if (!worker->ring && clock_now() >= worker->ring_retry_at &&
        (fd_is_scarce() || ring_open(worker->uring, RING_DEPTH, &worker->ring))) {
        worker->ring = NULL;
        worker->ring_retry_at = clock_now() + RING_RETRY;
    }
    return worker->ring;
}

void worker_drop_ring(struct file_worker *worker)
{
    if (worker->ring)
        ring_close(worker->uring, worker->ring);
    worker->ring = NULL;
}

static tl_status find_uring(const tl_uring **result)
{
    const tl_plugin *plugin;
    tl_status status = plugin_load("uring", sizeof(tl_uring), &plugin);
    if (status)
        return status;
    const tl_uring *uring = (const tl_uring *)plugin;
    void *trial;
    status = ring_open(uring, 1, &trial);
    if (!status) {
        ring_close(uring, trial);
        *result = uring;
    }
    return status;
}

static tl_status open_store(const char *kind, const tl_option *options, size_t count,
                            int64_t stall_timeout, tl_store_traits *traits, void **result)
{
    (void)kind;
    (void)stall_timeout;
    struct settings settings = {0};
    const tl_uring *uring = NULL;
    tl_status status = option_table_parse(&table, options, count, &settings);
    if (status)
        return status;
    if (settings.engine != ENGINE_THREADS && (status = find_uring(&uring)) &&
        settings.engine == ENGINE_URING)
        return status;
    /* Without a ring, only threads can keep a disk's queue full. */
    *traits = (tl_store_traits){.name = "files",
                                .workers = uring ? 4 : 32,
                                .batch_extents = uring ? 256 : 16,
                                .batch_bytes = 4 * MIB,
                                .least_gpu_part = 256 * KIB,
                                .answers_at_once = true};
    if (settings.threads)
        traits->workers = settings.threads;
    snprintf(traits->detail, sizeof traits->detail, "%s%s%s", uring ? "io_uring" : "a thread pool",
             status ? ", because " : "", status ? tl_last_error() : "");
    struct file_store *store = malloc(sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY("a store");
    *store = (struct file_store){uring, settings.gpudirect && !device_files_prepare()};
    if (store->uses_gpudirect)
        text_append(traits->detail, sizeof traits->detail, "; GPUDirect Storage through cuFile");
    else if (settings.gpudirect)
        text_append(traits->detail, sizeof traits->detail,
                    "; GPU memory is staged through the host, because %s", tl_last_error());
    *result = store;
    return TL_OK;
}

static tl_status start_worker(void *store, void **result)
{
    struct file_worker *worker = calloc(1, sizeof *worker);
    if (!worker)
        return FAIL_NO_MEMORY("a worker");
    worker->uring = ((struct file_store *)store)->uring;
    *result = worker;
    return TL_OK;
}

static void stop_worker(void *argument)
{
    struct file_worker *worker = argument;
    worker_drop_ring(worker);
    free(worker->bounce);
    free(worker);
}

const tl_store_backend file_backend = {
    .plugin = {sizeof(tl_store_backend), tl_last_error},
    .open = open_store,
    .close = free,
    .open_item = file_open,
    .close_item = file_close,
    .start_worker = start_worker,
    .stop_worker = stop_worker,
    .query = file_query,
    .read = file_read,
    .write = file_write,
    .begin = file_begin,
    .commit = file_commit,
    .end = file_end,
    .reopen_item = file_reopen,
    .read_cached = file_read_cached,
};
