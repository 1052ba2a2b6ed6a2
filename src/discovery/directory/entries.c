/* The agent's own entries, which all share one etcd lease.
 *
 * A caller's publish replaces whatever holds the key, because a restarted agent must displace its
 * predecessor. A predecessor's last request can do the same, late. So the renewal thread checks
 * that every entry is still there, and puts it back unless an incarnation that started later holds
 * its key.
 */
#include "agent/service.h"
#include "discovery/directory/directory.h"

#define WRITER_POLL (2 * MILLISECOND)
#define LAST_WORD_TIME SECOND

struct entry {
    char key[KEY_SIZE];
    struct record record;
    bool is_missing; /* from etcd, as far as we know */
    UT_hash_handle hh;
};

static void entry_free(struct entry *entry)
{
    if (entry)
        free((void *)entry->record.value);
    free(entry);
}

static void forget(tl_directory *directory, const char *key)
{
    struct entry *entry;
    HASH_FIND_STR(directory->entries, key, entry);
    if (entry)
        HASH_DEL(directory->entries, entry);
    entry_free(entry);
}

void entries_free(tl_directory *directory)
{
    HASH_DESTROY_ALL(hh, directory->entries, entry_free);
}

/* The current writer may be blocked on etcd, so waiting for it obeys `limits` too. */
static tl_status begin_writing(tl_directory *directory, const struct limits *limits)
{
    for (tl_status status;;) {
        if ((status = directory_enter(directory)))
            return status;
        bool is_taken = directory->is_writing;
        directory->is_writing = true;
        pthread_mutex_unlock(&directory->lock);
        if (!is_taken)
            return TL_OK;
        if (clock_now() >= limits->deadline)
            return FAIL(TL_ERR_UNREACHABLE, "etcd at %s has yet to answer an earlier request",
                        directory->settings.client.endpoints);
        if ((status = directory_pause(limits, WRITER_POLL)))
            return status;
    }
}

static void end_writing(tl_directory *directory)
{
    pthread_mutex_lock(&directory->lock);
    directory->is_writing = false;
    directory->has_entries = directory->entries != NULL;
    pthread_cond_broadcast(&directory->changed);
    pthread_mutex_unlock(&directory->lock);
}

static void mark_all_missing(tl_directory *directory)
{
    for (struct entry *entry = directory->entries; entry; entry = entry->hh.next)
        entry->is_missing = true;
}

static tl_status take_new_lease(tl_directory *directory, const struct limits *limits)
{
    mark_all_missing(directory);
    return ETCD(directory, grant, directory->client, limits, directory->lease,
                directory->settings.lease / SECOND);
}

/* A key that another has written is no longer under our lease. */
static tl_status check_entries(tl_directory *directory, const struct limits *limits)
{
    size_t expected = 0, found;
    for (struct entry *entry = directory->entries; entry; entry = entry->hh.next)
        expected += !entry->is_missing;
    tl_status status =
        ETCD(directory, count_keys, directory->client, limits, directory->lease, &found);
    if (!status && found < expected)
        mark_all_missing(directory);
    return status;
}

/* Gives TL_ERR_BUSY unless the key holds the metadata of a predecessor. */
static tl_status displace(tl_directory *directory, const struct limits *limits,
                          const struct record *record)
{
    void *value;
    size_t size;
    tl_status status = ETCD(directory, get, directory->client, limits, record->key, &value, &size);
    if (status || !value)
        return status ? status : TL_ERR_BUSY;
    struct contact holder;
    bool is_predecessor = !metadata_contact(value, size, &holder) &&
                          holder.started_at < agent_contact(directory->agent)->started_at;

    free(value);
    return is_predecessor ? ETCD(directory, put, directory->client, limits, record) : TL_ERR_BUSY;
}

static tl_status restore_entries(tl_directory *directory, const struct limits *limits,
                                 bool has_lease)
{
    tl_status status = begin_writing(directory, limits);
    if (status)
        return status;
    if (directory->entries)
        status = (has_lease ? check_entries : take_new_lease)(directory, limits);
    for (struct entry *entry = directory->entries; entry && !status; entry = entry->hh.next) {
        if (!entry->is_missing)
            continue;
        status = ETCD(directory, put_if_free, directory->client, limits, &entry->record);
        if (status == TL_ERR_BUSY)
            status = displace(directory, limits, &entry->record);
        entry->is_missing = status != TL_OK;
        status = status == TL_ERR_BUSY ? TL_OK : status;
    }
    end_writing(directory);
    return status;
}

static bool wait_for_entries(tl_directory *directory)
{
    pthread_mutex_lock(&directory->lock);
    while (!directory->has_entries && !directory->is_closed)
        condition_wait(&directory->changed, &directory->lock, NEVER);
    bool is_open = !directory->is_closed;
    pthread_mutex_unlock(&directory->lock);
    return is_open;
}

static void *run_renewer(void *argument)
{
    tl_directory *directory = argument;
    const struct settings *settings = &directory->settings;
    struct limits limits = {NEVER, directory->stop_flag};
    tl_status status = TL_OK;
    while (wait_for_entries(directory) &&
           !directory_pause(&limits, status ? settings->beat / 4 : settings->beat)) {
        status = ETCD(directory, renew, directory->client, &limits, directory->lease);
        /* What does not fit in before the next renewal is due is left for later. */
        struct limits brief = {clock_now() + settings->lease / 2, directory->stop_flag};
        if (!status || status == TL_ERR_STALE)
            status = restore_entries(directory, &brief, !status);
        directory_report(directory, &directory->renewer, status, "publishing");
    }
    return NULL;
}

/* Takes the entry on success. */
static tl_status try_to_publish(tl_directory *directory, const struct limits *limits,
                                void *argument)
{
    struct entry *entry = argument;
    tl_status status = begin_writing(directory, limits);
    if (status)
        return status;
    status = directory->entries ? ETCD(directory, put, directory->client, limits, &entry->record)
                                : TL_ERR_STALE;
    if (status == TL_ERR_STALE && !(status = take_new_lease(directory, limits)))
        status = ETCD(directory, put, directory->client, limits, &entry->record);
    if (status == TL_ERR_LIMIT)
        error_set("cannot publish %zu bytes of metadata: %s", entry->record.size, tl_last_error());
    if (!status) {
        forget(directory, entry->key);
        HASH_ADD_STR(directory->entries, key, entry);
        status = HASH_ADDED(entry, hh) ? TL_OK : FAIL_NO_MEMORY("an entry");
    }
    end_writing(directory);
    return status == TL_ERR_STALE ? TL_ERR_UNREACHABLE : status;
}

/* Publishes all regions if there is no label. */
static tl_status publish(tl_directory *directory, const char *label, const tl_region_id *regions,
                         size_t count, const tl_patience *patience)
{
    struct entry *entry = calloc(1, sizeof *entry);
    if (!entry)
        return FAIL_NO_MEMORY("an entry");
    void *metadata = NULL;
    size_t size = 0;
    tl_status status =
        label ? tl_metadata_export_partial(directory->agent, regions, count, &metadata, &size)
              : tl_metadata_export(directory->agent, &metadata, &size);
    entry->record = (struct record){entry->key, metadata, size, directory->lease};
    if (!status)
        status = settings_key(&directory->settings, agent_context(directory->agent)->name,
                              label ?: TL_FULL_LABEL, entry->key);
    if (!status && !(status = directory_enter(directory))) {
        status = directory_start(directory, &directory->renewer, run_renewer);
        pthread_mutex_unlock(&directory->lock);
    }
    if (status || (status = directory_retry(directory, patience, try_to_publish, entry)))
        entry_free(entry);
    return status;
}

tl_status tl_directory_publish(tl_directory *directory, const tl_patience *patience)
{
    REQUIRE(directory && patience);
    return publish(directory, NULL, NULL, 0, patience);
}

tl_status tl_directory_publish_partial(tl_directory *directory, const char *label,
                                       const tl_region_id *regions, size_t count,
                                       const tl_patience *patience)
{
    REQUIRE(directory && patience);
    if (!label || !*label)
        return FAIL(TL_ERR_INVALID, "partial metadata needs a label");
    return publish(directory, label, regions, count, patience);
}

static tl_status try_to_withdraw(tl_directory *directory, const struct limits *limits, void *key)
{
    tl_status status = begin_writing(directory, limits);
    if (status)
        return status;
    if (key && !(status = ETCD(directory, erase, directory->client, limits, key, directory->lease)))
        forget(directory, key);
    if (!key && !(status = ETCD(directory, revoke, directory->client, limits, directory->lease)))
        entries_free(directory);
    end_writing(directory);
    return status;
}

tl_status tl_directory_withdraw(tl_directory *directory, const char *label,
                                const tl_patience *patience)
{
    REQUIRE(directory && patience);
    char key[KEY_SIZE];
    tl_status status =
        settings_key(&directory->settings, agent_context(directory->agent)->name, label, key);
    return status ?: directory_retry(directory, patience, try_to_withdraw, label ? key : NULL);
}

void entries_revoke(tl_directory *directory)
{
    pthread_mutex_lock(&directory->lock);
    bool is_needed = directory->has_entries || directory->is_writing;
    pthread_mutex_unlock(&directory->lock);
    struct limits limits = {clock_now() + LAST_WORD_TIME, -1};
    if (is_needed && ETCD(directory, revoke, directory->client, &limits, directory->lease))
        log_write(&agent_context(directory->agent)->log, LOG_INFO,
                  "its entries are left to expire: %s", tl_last_error());
}
