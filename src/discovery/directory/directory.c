#include "discovery/directory/directory.h"

#include "platform/fd.h"
#include "platform/patience.h"

#include <poll.h>

#define FIRST_PAUSE (5 * MILLISECOND)
#define LONGEST_PAUSE (250 * MILLISECOND)

tl_status directory_enter(tl_directory *directory)
{
    if (agent_check_ours(directory->agent))
        return TL_ERR_CLOSED;
    pthread_mutex_lock(&directory->lock);
    if (!directory->is_closed)
        return TL_OK;
    pthread_mutex_unlock(&directory->lock);
    return FAIL(TL_ERR_CLOSED, "the directory of agent '%s' is closed",
                agent_context(directory->agent)->name);
}

static tl_status check_open(tl_directory *directory)
{
    tl_status status = directory_enter(directory);
    if (!status)
        pthread_mutex_unlock(&directory->lock);
    return status;
}

tl_status directory_start(tl_directory *directory, struct directory_thread *worker,
                          void *(*run)(void *))
{
    if (worker->has_started)
        return TL_OK;
    tl_status status = system_start_thread(
        &worker->thread, &agent_context(directory->agent)->progress.cores, run, directory);
    worker->has_started = !status;
    return status;
}

tl_status directory_pause(const struct limits *limits, int64_t duration)
{
    int64_t until = MIN(clock_now() + duration, limits->deadline);
    for (int64_t left; (left = until - clock_now()) > 0;) {
        struct timespec slice = clock_timespec(patience_slice(limits->patience, left));
        if (ppoll(&(struct pollfd){limits->stop_flag, POLLIN}, 1, &slice, NULL) > 0 ||
            patience_is_interrupted(limits->patience))
            return FAIL(TL_ERR_CANCELLED, "the call to etcd was interrupted");
    }
    return TL_OK;
}

tl_status directory_retry(tl_directory *directory, const tl_patience *patience,
                          tl_status (*attempt)(tl_directory *, const struct limits *, void *),
                          void *argument)
{
    int64_t deadline = clock_after(clock_now(), patience->timeout);
    struct limits limits = {deadline, directory->stop_flag, patience};
    tl_status status = check_open(directory);
    for (int64_t pause = FIRST_PAUSE; !status; pause = MIN(2 * pause, LONGEST_PAUSE)) {
        tl_status outcome = attempt(directory, &limits, argument);
        bool may_pass = outcome == TL_PENDING || outcome == TL_ERR_UNREACHABLE;
        status = may_pass ? directory_pause(&limits, pause) : outcome;
        if (!status && (!may_pass || clock_now() >= deadline))
            return outcome;
    }
    return status == TL_ERR_CANCELLED && check_open(directory) ? TL_ERR_CLOSED : status;
}

void directory_report(tl_directory *directory, struct directory_thread *worker, tl_status status,
                      const char *activity)
{
    if (status == TL_ERR_CANCELLED || status == TL_ERR_CLOSED)
        return;
    if (status && !worker->is_failing)
        log_write(&agent_context(directory->agent)->log, LOG_WARN,
                  "%s is interrupted, and will resume: %s", activity, tl_last_error());
    else if (!status && worker->is_failing)
        log_write(&agent_context(directory->agent)->log, LOG_INFO, "%s has resumed", activity);
    worker->is_failing = status != TL_OK;
}

static void shut_down(tl_directory *directory)
{
    pthread_mutex_lock(&directory->closing);
    if (directory_enter(directory) == TL_OK) {
        directory->is_closed = true;
        pthread_cond_broadcast(&directory->changed);
        flag_set(directory->stop_flag, true);
        flag_set(directory->doorbell, true);
        pthread_mutex_unlock(&directory->lock);
        if (directory->renewer.has_started)
            pthread_join(directory->renewer.thread, NULL);
        if (directory->watcher.has_started)
            pthread_join(directory->watcher.thread, NULL);
        entries_revoke(directory);
    }
    pthread_mutex_unlock(&directory->closing);
}

void tl_directory_release(tl_directory *directory)
{
    if (!directory || agent_check_ours(directory->agent) ||
        atomic_fetch_sub_explicit(&directory->references, 1, memory_order_acq_rel) > 1)
        return;
    entries_free(directory);
    watches_free(directory);
    if (directory->client)
        directory->etcd->close(directory->client);
    settings_free(&directory->settings);
    fd_close(&directory->stop_flag);
    fd_close(&directory->doorbell);
    pthread_cond_destroy(&directory->changed);
    pthread_mutex_destroy(&directory->lock);
    pthread_mutex_destroy(&directory->closing);
    context_drop(agent_context(directory->agent));
    free(directory);
}

static void stop(struct service *service)
{
    tl_directory *directory = CONTAINER_OF(service, tl_directory, service);
    shut_down(directory);
    tl_directory_release(directory);
}

void tl_directory_close(tl_directory *directory)
{
    if (!directory || agent_check_ours(directory->agent))
        return;
    shut_down(directory);
    if (agent_remove_service(directory->agent, &directory->service))
        tl_directory_release(directory);
}

static tl_status set_up(tl_directory *directory, const tl_option *options, size_t option_count)
{
    const tl_plugin *plugin;
    tl_status status = settings_load(&directory->settings, options, option_count)
                           ?: system_random(&directory->lease, sizeof directory->lease);
    if (status || (status = plugin_load("etcd", sizeof *directory->etcd, &plugin)))
        return status;
    directory->lease = (directory->lease & INT64_MAX) | 1; /* 0 would mean no lease */
    directory->etcd = (const struct client_table *)plugin;
    if ((directory->stop_flag = flag_open()) < 0 || (directory->doorbell = flag_open()) < 0)
        return FAIL(TL_ERR_SYSTEM, "cannot make an eventfd: %m");
    return ETCD(directory, open, &directory->settings.client, &directory->client);
}

tl_status tl_directory_open(tl_agent *agent, const tl_option *options, size_t option_count,
                            tl_directory **result)
{
    REQUIRE(agent && result);
    REQUIRE(options || !option_count);
    if (agent_check_ours(agent))
        return TL_ERR_CLOSED;
    tl_directory *directory = malloc(sizeof *directory);
    if (!directory)
        return FAIL_NO_MEMORY("a directory");
    *directory = (tl_directory){{stop}, 1, agent, .stop_flag = -1, .doorbell = -1};
    context_hold(agent_context(agent));
    pthread_mutex_init(&directory->closing, NULL);
    pthread_mutex_init(&directory->lock, NULL);
    condition_init(&directory->changed);
    tl_status status = set_up(directory, options, option_count);
    directory->references++; /* the agent's */
    if (status || (status = agent_add_service(agent, &directory->service))) {
        directory->references--;
        tl_directory_release(directory);
        return status;
    }
    *result = directory;
    return TL_OK;
}
