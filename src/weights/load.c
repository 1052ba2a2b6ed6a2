/* A load's post. Opening a file may hang where nothing can end the call, so a thread of its own
 * does that, and a cancel leaves it behind. */
#include "weights/checkpoint.h"
#include "weights/pull.h"

struct opener {
    tl_pull *pull; /* held */
    struct checkpoint checkpoint;
    tl_status status;
    char failure[TL_MAX_MESSAGE + 1];
    bool is_done, is_abandoned; /* under the agent's lock */
};

/* The thread's last error stays. */
static void destroy(struct opener *opener)
{
    memccpy(opener->failure, tl_last_error(), '\0', sizeof opener->failure);
    checkpoint_close(&opener->checkpoint);
    error_set("%s", opener->failure);
    lifetime_drop(&opener->pull->lifetime);
    free(opener);
}

static void *run(void *argument)
{
    struct opener *opener = argument;
    struct context *context = opener->pull->lifetime.context;
    opener->status = checkpoint_open(&opener->checkpoint);
    memccpy(opener->failure, tl_last_error(), '\0', sizeof opener->failure);
    context_lock(context);
    bool is_abandoned = opener->is_abandoned;
    opener->is_done = true;
    pull_wake(opener->pull);
    context_unlock(context);
    if (is_abandoned)
        destroy(opener);
    return NULL;
}

static bool is_over(void *argument)
{
    const struct opener *opener = argument;
    return opener->is_done || opener->pull->is_cancelled;
}

/* Sets `*opener` to NULL if it was left to its thread. */
static tl_status open_checkpoint(tl_pull *pull, struct opener **opener)
{
    struct context *context = pull->lifetime.context;
    pthread_t thread;
    tl_status status = system_start_thread(&thread, &context->progress.cores, run, *opener);
    if (status)
        return status;
    context_lock(context);
    progress_sleep(&context->progress, is_over, *opener, NEVER);
    bool is_done = (*opener)->is_done;
    (*opener)->is_abandoned = !is_done;
    context_unlock(context);
    if (is_done) {
        pthread_join(thread, NULL);
        return (*opener)->status ? FAIL((*opener)->status, "%s", (*opener)->failure) : TL_OK;
    }
    pthread_detach(thread);
    *opener = NULL;
    return pull_pause(pull, 0, 0) ?: TL_ERR_CANCELLED;
}

tl_status load_run(tl_pull *pull)
{
    struct source *store = pull->route.sources;
    tl_peer_info info;
    tl_status status = tl_peer_describe(store->peer, &info, sizeof info);
    struct opener *opener = status ? NULL : calloc(1, sizeof *opener);
    if (!opener)
        return status ?: FAIL_NO_MEMORY("a load");
    bool is_on_disk = info.transport && !strcmp(info.transport, "file");
    lifetime_hold(&pull->lifetime);
    opener->pull = pull;
    opener->checkpoint =
        (struct checkpoint){pull->lifetime.agent, store->peer,       is_on_disk,
                            pull->name,           pull->safetensors, &pull->tensors.shards};
    if (!(status = open_checkpoint(pull, &opener))) {
        store->memory = store->peer;
        store->manifest.shards = opener->checkpoint.held;
        opener->checkpoint.held = (struct shards){0};
        status = pull_plan(pull, is_on_disk ? SOURCE_FILES : SOURCE_OBJECTS, "there")
                     ?: fetch_route(pull, &pull->route)
                     ?: checkpoint_check_unchanged(&opener->checkpoint)
                     ?: fetch_copies(pull);
        route_clear(&pull->route);
    }
    if (opener)
        destroy(opener);
    return status;
}
