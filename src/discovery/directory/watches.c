/* Other agents' entries: fetched once, or watched.
 *
 * One feed covers the namespace, and only says which entries to read again. After a reconnect all
 * are read, so nothing depends on etcd's history.
 *
 * An outage may lose or expire the entries of live agents, which then republish. So a missing entry
 * is ignored for a grace period of one lease after a reconnect, and after an older incarnation has
 * overwritten the entry and then expired.
 */
#include "agent/service.h"
#include "discovery/directory/directory.h"
#include "platform/fd.h"

#include <stdio.h>

struct directory_watch {
    tl_directory_change change;
    int64_t read_at; /* NEVER while it is up to date */
    void *metadata;  /* what was loaded last, or NULL */
    size_t size;
    uint8_t incarnation[TL_INCARNATION_SIZE]; /* of `metadata` */
    bool is_superseded;                       /* the entry holds an older incarnation's metadata */
    int64_t grace_until;                      /* for the newer incarnation to republish */
    bool is_loading; /* a thread is loading it without the lock; do not free */
    UT_hash_handle hh;
    struct directory_watch *prev, *next; /* in `changes` if `prev` is set */
    char key[];
};

struct lookup {
    char key[KEY_SIZE];
    void *value;
    size_t size;
    bool was_missing;                         /* at the last attempt that had its full time */
    uint8_t incarnation[TL_INCARNATION_SIZE]; /* of the value, once that has been loaded */
};

struct watcher {
    tl_directory *directory;
    struct feed *feed;
    int64_t check_at, grace_until;
};

/* Whoever wrote the key must not be able to displace some other peer with it. */
static tl_status load(tl_agent *agent, const char *name, struct lookup *lookup, tl_peer **peer)
{
    struct contact contact;
    tl_status status = metadata_contact(lookup->value, lookup->size, &contact);
    if (!status && strcmp(contact.name, name) != 0)
        status = FAIL(TL_ERR_METADATA, "the metadata is that of '%s'", contact.name);
    if (!status) {
        memcpy(lookup->incarnation, contact.identity.incarnation, TL_INCARNATION_SIZE);
        status = agent_add_peer(agent, lookup->value, lookup->size, peer);
    }
    return status ? FAIL(status, "cannot load %s from etcd: %s", lookup->key, tl_last_error())
                  : TL_OK;
}

static tl_status read_entry(tl_directory *directory, const struct limits *limits,
                            struct lookup *lookup)
{
    return ETCD(directory, get, directory->client, limits, lookup->key, &lookup->value,
                &lookup->size);
}

static struct directory_watch *find(const tl_directory *directory, const char *key)
{
    struct directory_watch *watch;
    HASH_FIND_STR(directory->watches, key, watch);
    return watch;
}

static void unlist_change(tl_directory *directory, struct directory_watch *watch)
{
    if (watch->prev)
        DL_DELETE(directory->changes, watch);
    watch->prev = NULL;
}

/* Takes the metadata, which is NULL for an entry that has gone. */
static void note_change(tl_directory *directory, struct directory_watch *watch, void *metadata,
                        size_t size)
{
    free(watch->metadata);
    watch->metadata = metadata;
    watch->size = size;
    watch->change.is_present = metadata != NULL;
    unlist_change(directory, watch);
    DL_APPEND(directory->changes, watch);
    pthread_cond_broadcast(&directory->changed);
}

static bool keeps_peer(const struct directory_watch *other, const struct directory_watch *gone)
{
    return other != gone && other->metadata &&
           !memcmp(other->incarnation, gone->incarnation, TL_INCARNATION_SIZE);
}

static void entry_is_gone(tl_directory *directory, struct directory_watch *watch)
{
    const struct directory_watch *other = directory->watches;
    while (other && !keeps_peer(other, watch))
        other = other->hh.next;
    if (!other)
        agent_withdraw_peer(directory->agent, watch->metadata, watch->size);
    log_write(&agent_context(directory->agent)->log, LOG_INFO, "%s has gone from etcd", watch->key);
    note_change(directory, watch, NULL, 0);
}

/* Like find(), but waits until no thread is loading the watch. May drop the lock. */
static struct directory_watch *find_idle(tl_directory *directory, const char *key)
{
    struct directory_watch *watch;
    while ((watch = find(directory, key)) && watch->is_loading)
        condition_wait(&directory->changed, &directory->lock, NEVER);
    return watch;
}

static void end_grace(struct directory_watch *watch)
{
    watch->is_superseded = false;
    watch->grace_until = 0;
}

static bool is_known(const struct directory_watch *watch, const struct lookup *lookup)
{
    return watch->metadata && watch->size == lookup->size &&
           !memcmp(watch->metadata, lookup->value, lookup->size);
}

/* Takes the value on success. A failure is logged unless the caller asks for the peer. Drops the
 * lock, because loading can take seconds, in which our own lease must be renewed. */
static tl_status entry_is_there(tl_directory *directory, struct directory_watch *watch,
                                struct lookup *lookup, tl_peer **peer)
{
    watch->is_loading = true;
    pthread_mutex_unlock(&directory->lock);
    tl_status status = load(directory->agent, watch->change.name, lookup, peer);
    pthread_mutex_lock(&directory->lock);
    watch->is_loading = false;
    pthread_cond_broadcast(&directory->changed);
    if (!status) {
        memcpy(watch->incarnation, lookup->incarnation, TL_INCARNATION_SIZE);
        note_change(directory, watch, lookup->value, lookup->size);
        lookup->value = NULL;
        end_grace(watch);
    } else if (!peer && status != TL_ERR_CLOSED &&
               !(status == TL_ERR_STALE && watch->is_superseded)) {
        log_write(&agent_context(directory->agent)->log, LOG_WARN, "%s", tl_last_error());
    }
    watch->is_superseded = status == TL_ERR_STALE;
    if (watch->is_superseded) /* retry: the newer incarnation may die first */
        watch->read_at = MIN(watch->read_at, clock_now() + directory->settings.lease);
    return peer ? status : TL_OK;
}

static void entry_is_missing(struct watcher *watcher, struct directory_watch *watch)
{
    tl_directory *directory = watcher->directory;
    if (watch->is_superseded)
        watch->grace_until = clock_now() + directory->settings.lease;
    watch->is_superseded = false;
    int64_t grace_until = MAX(watcher->grace_until, watch->grace_until);
    if (watch->metadata && clock_now() < grace_until)
        watch->read_at = grace_until;
    else if (watch->metadata)
        entry_is_gone(directory, watch);
}

static tl_status refresh(struct watcher *watcher, const struct limits *limits,
                         struct lookup *lookup)
{
    tl_directory *directory = watcher->directory;
    tl_status status = read_entry(directory, limits, lookup);
    if (!status && !lookup->value) /* the feed may not have noticed an outage yet */
        status = ETCD(directory, feed_check, watcher->feed, limits);
    if (!status && !(status = directory_enter(directory))) {
        struct directory_watch *watch = find_idle(directory, lookup->key);
        if (watch && !lookup->value)
            entry_is_missing(watcher, watch);
        else if (watch && is_known(watch, lookup))
            end_grace(watch);
        else if (watch)
            entry_is_there(directory, watch, lookup, NULL);
        pthread_mutex_unlock(&directory->lock);
    }
    free(lookup->value);
    return status;
}

/* NULL stands for every key. */
static void mark_unread(tl_directory *directory, const char *key)
{
    pthread_mutex_lock(&directory->lock);
    struct directory_watch *watch = key ? find(directory, key) : directory->watches;
    for (; watch; watch = key ? NULL : watch->hh.next)
        watch->read_at = 0;
    pthread_mutex_unlock(&directory->lock);
}

/* Does one thing: checks the feed, reads an entry, or waits for news. */
static tl_status watch_once(struct watcher *watcher)
{
    tl_directory *directory = watcher->directory;
    struct limits limits = {NEVER, directory->stop_flag};
    int64_t now = clock_now();
    if (now >= watcher->check_at) {
        watcher->check_at = now + directory->settings.beat;
        return ETCD(directory, feed_check, watcher->feed, &limits);
    }
    tl_status status = directory_enter(directory);
    if (status)
        return status;
    flag_set(directory->doorbell, false);
    struct limits news = {watcher->check_at, directory->doorbell};
    struct lookup lookup = {0};
    struct directory_watch *watch = directory->watches;
    for (; watch && watch->read_at > now; watch = watch->hh.next)
        news.deadline = MIN(news.deadline, watch->read_at);
    if (watch) {
        watch->read_at = NEVER;
        snprintf(lookup.key, sizeof lookup.key, "%s", watch->key);
    }
    pthread_mutex_unlock(&directory->lock);
    if (*lookup.key)
        return refresh(watcher, &limits, &lookup);
    if (!(status = ETCD(directory, feed_next, watcher->feed, &news, lookup.key)))
        mark_unread(directory, lookup.key);
    return status == TL_PENDING ? TL_OK : status;
}

static void *run_watcher(void *argument)
{
    tl_directory *directory = argument;
    const struct settings *settings = &directory->settings;
    struct limits limits = {NEVER, directory->stop_flag};
    int64_t grace = 0;
    do {
        struct watcher watcher = {directory};
        tl_status status =
            ETCD(directory, feed_open, directory->client, &limits, settings->prefix, &watcher.feed);
        if (!status) {
            directory_report(directory, &directory->watcher, TL_OK, "watching");
            watcher.check_at = clock_now() + settings->beat;
            watcher.grace_until = clock_now() + grace;
            mark_unread(directory, NULL);
        }
        while (!status)
            status = watch_once(&watcher);
        directory_report(directory, &directory->watcher, status, "watching");
        directory->etcd->feed_close(watcher.feed);
        grace = settings->lease;
    } while (!directory_pause(&limits, settings->beat / 4));
    return NULL;
}

static void remove_watch(tl_directory *directory, struct directory_watch *watch)
{
    unlist_change(directory, watch);
    HASH_DEL(directory->watches, watch); /* NOLINT(clang-analyzer-unix.Malloc) */
    free(watch->metadata);
    free(watch);
}

static struct directory_watch *add_watch(tl_directory *directory, const char *name,
                                         const char *label, const char *key)
{
    struct directory_watch *watch = calloc(1, sizeof *watch + strlen(key) + 1);
    if (!watch)
        return NULL;
    memcpy(watch->key, key, strlen(key) + 1);
    memcpy(watch->change.name, name, strlen(name) + 1);
    memcpy(watch->change.label, label, strlen(label) + 1);
    HASH_ADD_STR(directory->watches, key, watch);
    if (HASH_ADDED(watch, hh))
        return watch;
    free(watch);
    return NULL;
}

static tl_status begin_watch(tl_directory *directory, const char *name, const char *label,
                             struct lookup *lookup, tl_peer **peer)
{
    struct directory_watch *known = find_idle(directory, lookup->key);
    struct directory_watch *watch = known ? known : add_watch(directory, name, label, lookup->key);
    if (!watch)
        return FAIL_NO_MEMORY("a watch");
    watch->read_at = 0; /* it may have changed since it was read */
    flag_set(directory->doorbell, true);
    tl_status status = lookup->value ? entry_is_there(directory, watch, lookup, peer) : TL_OK;
    if (status && !known)
        remove_watch(directory, watch);
    return status;
}

struct request {
    const char *name, *label;
    bool watches;
    tl_peer **peer; /* NULL if the entry is not waited for */
    struct lookup lookup;
    char refusal[TL_MAX_MESSAGE + 1]; /* of the last entry, if it was a stale one */
};

static tl_status load_and_watch(tl_directory *directory, struct request *request)
{
    tl_status status = directory_enter(directory);
    if (status)
        return status;
    status = directory_start(directory, &directory->watcher, run_watcher)
                 ?: begin_watch(directory, request->name, label_or_full(request->label),
                                &request->lookup, request->peer);
    pthread_mutex_unlock(&directory->lock);
    return status;
}

/* A stale entry counts as a missing one: the live incarnation has yet to publish over it. */
static tl_status try_request(tl_directory *directory, const struct limits *limits, void *argument)
{
    struct request *request = argument;
    struct lookup *lookup = &request->lookup;
    tl_status status = read_entry(directory, limits, lookup);
    if (request->peer && (status != TL_ERR_UNREACHABLE || clock_now() < limits->deadline))
        lookup->was_missing = !status && !lookup->value;
    if (request->peer && lookup->was_missing)
        return TL_PENDING;
    if (!status)
        status = request->watches ? load_and_watch(directory, request)
                                  : load(directory->agent, request->name, lookup, request->peer);
    free(lookup->value);
    lookup->value = NULL;
    if (status != TL_ERR_STALE)
        return status;
    snprintf(request->refusal, sizeof request->refusal, "%s", tl_last_error());
    lookup->was_missing = true;
    return TL_PENDING;
}

static tl_status serve_request(tl_directory *directory, struct request request,
                               const tl_patience *patience)
{
    char *key = request.lookup.key;
    tl_status status = settings_key(&directory->settings, request.name, request.label, key)
                           ?: directory_retry(directory, patience, try_request, &request);
    if (status != TL_PENDING)
        return status;
    if (*request.refusal)
        return FAIL(TL_ERR_STALE, "%s", request.refusal);
    return FAIL(TL_ERR_NOT_FOUND, "'%s' has not published %s in etcd at %s, after %g s",
                request.name, key, directory->settings.client.endpoints,
                clock_seconds(patience->timeout));
}

tl_status tl_directory_fetch(tl_directory *directory, const char *name, const char *label,
                             const tl_patience *patience, tl_peer **peer)
{
    REQUIRE(directory && name && patience && peer);
    return serve_request(directory, (struct request){name, label, false, peer}, patience);
}

tl_status tl_directory_watch(tl_directory *directory, const char *name, const char *label,
                             const tl_patience *patience, tl_peer **peer)
{
    REQUIRE(directory && name && patience);
    return serve_request(directory, (struct request){name, label, true, peer}, patience);
}

tl_status tl_directory_unwatch(tl_directory *directory, const char *name, const char *label)
{
    REQUIRE(directory && name);
    char key[KEY_SIZE];
    tl_status status = settings_key(&directory->settings, name, label, key);
    if (status || (status = directory_enter(directory)))
        return status;
    struct directory_watch *watch = find_idle(directory, key);
    if (watch)
        remove_watch(directory, watch);
    pthread_mutex_unlock(&directory->lock);
    return TL_OK;
}

void watches_free(tl_directory *directory)
{
    struct directory_watch *watch, *next;
    HASH_ITER (hh, directory->watches, watch, next)
        remove_watch(directory, watch);
}

tl_status tl_directory_next_change(tl_directory *directory, int64_t timeout,
                                   tl_directory_change *change, size_t change_size)
{
    REQUIRE(directory && change);
    int64_t deadline = clock_after(clock_now(), timeout);
    tl_status status;
    while (!(status = directory_enter(directory))) {
        struct directory_watch *watch = directory->changes;
        bool is_late = clock_now() >= deadline;
        if (watch) {
            copy_out(change, change_size, &watch->change, sizeof watch->change);
            unlist_change(directory, watch);
        } else if (!is_late) {
            condition_wait(&directory->changed, &directory->lock, deadline);
        }
        pthread_mutex_unlock(&directory->lock);
        if (watch || is_late)
            return watch ? TL_OK : TL_PENDING;
    }
    return status;
}
