/* NIXL's metadata calls return at once. Towline's block, so they run in the background, with a
 * thread for each address that has some waiting, so that one absent peer delays no other. */
#include "agent.h"
#include "settings.h"

#include <signal.h>

#define PATIENCE (30 * SECOND)
#define NIXL_ETCD_TIMEOUT (5 * SECOND) /* its default; too short for a large job's start */
#define FLUSH_TIME SECOND
#define SPINNING_GAP (100 * MICROSECOND)
#define LONGEST_PAUSE MILLISECOND
#define PLACE_SIZE (2 * TL_MAX_NAME + 16)

struct errand {
    struct errand *prev, *next;
    enum { SEND, WITHDRAW, FETCH } kind;
    tl_agent *engine;
    tl_directory *directory; /* NULL for a listener */
    char address[PLACE_SIZE], name[TL_MAX_NAME + 1], label[TL_MAX_NAME + 1];
    tl_region_id *regions; /* NULL for all */
    size_t region_count;
};

struct errand_queue {
    char key[PLACE_SIZE];
    nx_agent *agent;
    struct errand *errands;
    UT_hash_handle hh;
};

struct fetch_failure {
    char name[TL_MAX_NAME + 1], message[TL_MAX_MESSAGE + 1];
    tl_status cause;
    UT_hash_handle hh;
};

/* An entry in etcd that the client has fetched, and has not removed since. */
struct watch {
    struct watch *next; /* of the same peer; only the first is in the table */
    char name[TL_MAX_NAME + 1], label[TL_MAX_NAME + 1];
    UT_hash_handle hh;
};

/* ---- What fetches leave behind. These need the agent's lock. ---- */

static struct fetch_failure *take_failure(nx_agent *agent, const char *name)
{
    struct fetch_failure *failure;
    HASH_FIND_STR(agent->failures, name, failure);
    if (failure)
        HASH_DEL(agent->failures, failure);
    return failure;
}

static void note_failure(nx_agent *agent, const char *name)
{
    free(take_failure(agent, name));
    if (HASH_COUNT(agent->failures) >= TL_MAX_PEERS) /* nobody polls for these */
        HASH_DESTROY_ALL(hh, agent->failures, free);
    struct fetch_failure *failure = calloc(1, sizeof *failure);
    if (!failure)
        return;
    snprintf(failure->name, sizeof failure->name, "%s", name);
    snprintf(failure->message, sizeof failure->message, "%s", nx_last_error());
    failure->cause = nx_last_cause();
    HASH_ADD_STR(agent->failures, name, failure);
    if (!HASH_ADDED(failure, hh))
        free(failure);
}

static struct watch *watches_of(nx_agent *agent, const char *name)
{
    struct watch *first;
    HASH_FIND_STR(agent->watches, name, first);
    return first;
}

static bool is_watched(nx_agent *agent, const struct errand *errand)
{
    const struct watch *watch = watches_of(agent, errand->name);
    while (watch && strcmp(watch->label, errand->label) != 0)
        watch = watch->next;
    return watch;
}

static nx_status add_watch(nx_agent *agent, const struct errand *errand)
{
    if (is_watched(agent, errand))
        return NX_SUCCESS;
    struct watch *first = watches_of(agent, errand->name), *watch = calloc(1, sizeof *watch);
    if (!watch)
        return OUT_OF_MEMORY();
    memcpy(watch->name, errand->name, sizeof watch->name);
    memcpy(watch->label, errand->label, sizeof watch->label);
    if (first) {
        LL_APPEND_ELEM(first, first, watch);
        return NX_SUCCESS;
    }
    HASH_ADD_STR(agent->watches, name, watch);
    if (HASH_ADDED(watch, hh))
        return NX_SUCCESS;
    free(watch);
    return OUT_OF_MEMORY();
}

static void free_watches(struct watch *first)
{
    for (struct watch *next; first; first = next) {
        next = first->next;
        free(first);
    }
}

/* ---- The background ---- */

static int is_released(void *agent)
{
    return ((nx_agent *)agent)->is_released;
}

/* A peer that the client removes meanwhile stays removed. */
static nx_status follow(nx_agent *agent, const struct errand *errand, tl_patience patience)
{
    if (agent->config.etcd_timeout > 0 && agent->config.etcd_timeout != NIXL_ETCD_TIMEOUT)
        patience.timeout = agent->config.etcd_timeout;
    tl_peer *peer;
    TRY(outcome(
        tl_directory_watch(errand->directory, errand->name, errand->label, &patience, &peer)));
    pthread_mutex_lock(&agent->lock);
    bool is_wanted = is_watched(agent, errand);
    pthread_mutex_unlock(&agent->lock);
    if (!is_wanted) {
        tl_directory_unwatch(errand->directory, errand->name, errand->label);
        tl_peer_remove(peer);
    }
    tl_peer_release(peer);
    return NX_SUCCESS;
}

static nx_status fetch(const struct errand *errand, const tl_patience *patience)
{
    tl_peer *peer;
    TRY(outcome(tl_peer_fetch(errand->engine, errand->address, patience, &peer)));
    bool is_other = strcmp(tl_peer_name(peer), errand->name) != 0;
    if (is_other)
        failure_set(TL_ERR_NOT_FOUND, "the agent at %s is '%s', not '%s'", errand->address,
                    tl_peer_name(peer), errand->name);
    tl_peer_release(peer);
    return is_other ? NX_ERR_NOT_FOUND : NX_SUCCESS;
}

static nx_status run(nx_agent *agent, const struct errand *errand)
{
    tl_patience patience = {PATIENCE, is_released, agent};
    tl_directory *directory = errand->directory;
    if (errand->kind == FETCH)
        return directory ? follow(agent, errand, patience) : fetch(errand, &patience);
    if (errand->kind == WITHDRAW)
        return outcome(directory ? tl_directory_withdraw(directory, NULL, &patience)
                                 : tl_agent_withdraw(errand->engine, errand->address, &patience));
    if (!errand->regions)
        return outcome(directory ? tl_directory_publish(directory, &patience)
                                 : tl_agent_announce(errand->engine, errand->address, &patience));
    return outcome(directory
                       ? tl_directory_publish_partial(directory, errand->label, errand->regions,
                                                      errand->region_count, &patience)
                       : tl_agent_announce_partial(errand->engine, errand->address, errand->regions,
                                                   errand->region_count, &patience));
}

static void *work(void *argument)
{
    struct errand_queue *queue = argument;
    nx_agent *agent = queue->agent;
    pthread_mutex_lock(&agent->lock);
    for (struct errand *errand; (errand = queue->errands); free(errand)) {
        DL_DELETE(queue->errands, errand);
        pthread_mutex_unlock(&agent->lock);
        nx_status status = run(agent, errand);
        if (status && !agent->is_released && nx_last_cause() != TL_ERR_CLOSED)
            log_line(TL_LOG_ERROR, "%s", nx_last_error());
        free(errand->regions);
        pthread_mutex_lock(&agent->lock);
        if (status && errand->kind == FETCH)
            note_failure(agent, errand->name);
        --*(errand->kind == FETCH ? &agent->fetches : &agent->updates);
        pthread_cond_broadcast(&agent->errand_ended);
    }
    HASH_DEL(agent->queues, queue);
    pthread_mutex_unlock(&agent->lock);
    free(queue);
    agent_drop(agent);
    return NULL;
}

/* The thread takes none of the program's signals. */
static bool start_thread(struct errand_queue *queue)
{
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = !pthread_create(&thread, NULL, work, queue);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (has_started)
        pthread_detach(thread);
    return has_started;
}

/* A new queue's thread first waits for the lock, which the caller holds. */
static struct errand_queue *find_queue(nx_agent *agent, const char *key)
{
    struct errand_queue *queue;
    HASH_FIND_STR(agent->queues, key, queue);
    if (queue || !(queue = calloc(1, sizeof *queue)))
        return queue;
    snprintf(queue->key, sizeof queue->key, "%s", key);
    queue->agent = agent;
    HASH_ADD_STR(agent->queues, key, queue);
    if (HASH_ADDED(queue, hh) && start_thread(queue)) {
        agent->references++;
        return queue;
    }
    if (HASH_ADDED(queue, hh))
        HASH_DEL(agent->queues, queue);
    free(queue);
    return NULL;
}

/* ---- Callers ---- */

static nx_status open_etcd_locked(nx_agent *agent, tl_agent *engine)
{
    return agent->directory ? NX_SUCCESS : settings_open_etcd(engine, &agent->directory);
}

nx_status nx_etcd_open(nx_agent *agent)
{
    tl_agent *engine;
    TRY(nx_agent_engine(agent, &engine));
    pthread_mutex_lock(&agent->lock);
    nx_status status = open_etcd_locked(agent, engine);
    pthread_mutex_unlock(&agent->lock);
    return status;
}

static nx_status enqueue_locked(nx_agent *agent, const struct errand *given)
{
    bool is_etcd = !*given->address;
    if (is_etcd)
        TRY(open_etcd_locked(agent, given->engine));
    if (is_etcd && given->kind == FETCH)
        TRY(add_watch(agent, given));
    /* In etcd, one queue keeps the agent's own entries in order, and each fetch has its own. */
    char key[PLACE_SIZE];
    snprintf(key, sizeof key, "%s\n%s", given->name, given->kind == FETCH ? given->label : "");
    struct errand_queue *queue = find_queue(agent, is_etcd ? key : given->address);
    struct errand *errand = queue ? malloc(sizeof *errand) : NULL;
    if (!errand)
        return REFUSE(NX_ERR_BACKEND, "no memory or thread is left for a call in the background");
    *errand = *given;
    errand->directory = is_etcd ? agent->directory : NULL;
    DL_APPEND(queue->errands, errand);
    if (errand->kind == FETCH) {
        free(take_failure(agent, errand->name));
        agent->fetches++;
    } else {
        agent->updates++;
    }
    return NX_SUCCESS;
}

static nx_status copy_name(char to[TL_MAX_NAME + 1], const char *from, const char *what)
{
    return snprintf(to, TL_MAX_NAME + 1, "%s", from ?: "") <= TL_MAX_NAME
               ? NX_SUCCESS
               : REFUSE(NX_ERR_INVALID_PARAM, "%s has more than %d bytes", what, TL_MAX_NAME);
}

static nx_status enqueue(nx_agent *agent, struct errand *errand, nx_place place)
{
    nx_text host = trimmed(place.host);
    if (host.size > TL_MAX_NAME)
        return REFUSE(NX_ERR_INVALID_PARAM, "a host's name has more than %d bytes", TL_MAX_NAME);
    bool needs_brackets = memchr(host.bytes, ':', host.size) && *host.bytes != '[';
    if (host.size)
        snprintf(errand->address, sizeof errand->address, needs_brackets ? "[%.*s]:%d" : "%.*s:%d",
                 (int)host.size, host.bytes, place.port ?: NX_DEFAULT_PORT);
    TRY(copy_name(errand->label, place.label, "the label"));
    if (errand->regions && !host.size && !*errand->label)
        return REFUSE(NX_ERR_INVALID_PARAM,
                      "partial metadata needs an address, or a label in etcd");
    TRY(nx_agent_engine(agent, &errand->engine));
    pthread_mutex_lock(&agent->lock);
    nx_status status = enqueue_locked(agent, errand);
    pthread_mutex_unlock(&agent->lock);
    return status;
}

nx_status nx_metadata_send(nx_agent *agent, const nx_descs *only, nx_place place)
{
    struct errand errand = {.kind = SEND, .region_count = only ? only->count : 0};
    if (only)
        TRY(regions_find(agent, only, &errand.regions));
    nx_status status = enqueue(agent, &errand, place);
    if (status)
        free(errand.regions);
    return status;
}

nx_status nx_metadata_withdraw(nx_agent *agent, nx_place place)
{
    return enqueue(agent, &(struct errand){.kind = WITHDRAW}, place);
}

nx_status nx_metadata_fetch(nx_agent *agent, const char *name, nx_place place)
{
    struct errand errand = {.kind = FETCH};
    TRY(copy_name(errand.name, name, "the agent's name"));
    return enqueue(agent, &errand, place);
}

void nx_metadata_flush(nx_agent *agent)
{
    if (agent_check(agent))
        return;
    struct timespec until = clock_timespec(clock_now() + FLUSH_TIME);
    pthread_mutex_lock(&agent->lock);
    while (agent->updates && !agent->is_flushed)
        agent->is_flushed = pthread_cond_timedwait(&agent->errand_ended, &agent->lock, &until);
    pthread_mutex_unlock(&agent->lock);
}

/* A client that polls for one peer back to back takes the core that the fetch needs. */
static void pause_if_spinning(nx_agent *agent, const char *name)
{
    int64_t now = clock_now();
    struct timespec until = clock_timespec(now + LONGEST_PAUSE);
    if (agent->fetches && now - agent->last_check_at < SPINNING_GAP &&
        !strcmp(name, agent->last_checked))
        pthread_cond_timedwait(&agent->errand_ended, &agent->lock, &until);
    snprintf(agent->last_checked, sizeof agent->last_checked, "%s", name);
    agent->last_check_at = clock_now();
}

nx_status errands_poll(nx_agent *agent, const char *name)
{
    pthread_mutex_lock(&agent->lock);
    struct fetch_failure *failure = take_failure(agent, name);
    if (!failure)
        pause_if_spinning(agent, name);
    pthread_mutex_unlock(&agent->lock);
    if (!failure)
        return NX_IN_PROG;
    failure_set(failure->cause, "%s", failure->message);
    free(failure);
    return status_for(nx_last_cause());
}

void errands_forget(nx_agent *agent, const char *name)
{
    pthread_mutex_lock(&agent->lock);
    free(take_failure(agent, name));
    struct watch *first = watches_of(agent, name);
    if (first)
        HASH_DEL(agent->watches, first);
    tl_directory *directory = agent->directory;
    pthread_mutex_unlock(&agent->lock);
    for (const struct watch *watch = first; directory && watch; watch = watch->next)
        tl_directory_unwatch(directory, name, watch->label);
    free_watches(first);
}

void errands_free(nx_agent *agent)
{
    HASH_DESTROY_ALL(hh, agent->failures, free);
    HASH_DESTROY_ALL(hh, agent->watches, free_watches);
}
