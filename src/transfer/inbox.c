#include "transfer/inbox.h"

#include "platform/fd.h"
#include "transfer/outbox.h"

#define BACKLOG_BYTES (64 * MIB)

struct inbox_entry {
    tl_notification notification;
    struct inbox_entry *prev, *next;
    uint64_t copies;             /* that are yet to be taken */
    _Atomic uint64_t unreleased; /* each copy is the same entry, and is released once */
    char bytes[];                /* the message, then the sender's name */
};

struct latest_entry {
    struct inbox_entry *entry;
    UT_hash_handle hh;
    char sender[];
};

struct inbox_entry *inbox_entry_new(const char *sender, size_t size, void **message)
{
    size_t sender_size = strlen(sender) + 1;
    struct inbox_entry *entry = malloc(sizeof *entry + size + sender_size);
    if (!entry)
        return NULL;
    entry->notification =
        (tl_notification){.sender = memcpy(entry->bytes + size, sender, sender_size),
                          .message = entry->bytes,
                          .size = size};
    entry->copies = 1;
    atomic_init(&entry->unreleased, 1);
    *message = entry->bytes;
    return entry;
}

/* Lets go of that many of its copies. */
static void release(struct inbox_entry *entry, uint64_t copies)
{
    if (atomic_fetch_sub_explicit(&entry->unreleased, copies, memory_order_acq_rel) == copies)
        free(entry);
}

void tl_notification_release(tl_notification *notification)
{
    if (notification)
        release(CONTAINER_OF(notification, struct inbox_entry, notification), 1);
}

static void free_all(struct inbox_entry *entries)
{
    struct inbox_entry *entry, *next;
    DL_FOREACH_SAFE (entries, entry, next)
        release(entry, entry->copies);
}

static bool is_full(const struct inbox *inbox)
{
    uint64_t backlog = inbox->context->options.notification_backlog;
    return inbox->is_collected ? inbox->count >= backlog || inbox->bytes >= BACKLOG_BYTES
                               : inbox->count >= MAX(backlog, UNCOLLECTED_COUNT) ||
                                     inbox->bytes >= UNCOLLECTED_MIB * MIB;
}

bool inbox_pushes_back(const struct inbox *inbox)
{
    return inbox->is_collected && is_full(inbox);
}

static void push(struct inbox *inbox, struct inbox_source *source, struct inbox_entry *entry)
{
    if (!inbox->entries && inbox->fd >= 0)
        flag_set(inbox->fd, true);
    DL_APPEND(inbox->entries, entry);
    inbox->count++;
    inbox->waiting++;
    inbox->bytes += entry->notification.size;
    source->queued++;
}

static struct inbox_entry *pop(struct inbox *inbox)
{
    struct inbox_entry *entry = inbox->entries;
    inbox->waiting--;
    if (--entry->copies)
        return entry;
    DL_DELETE(inbox->entries, entry);
    inbox->count--;
    inbox->bytes -= entry->notification.size;
    if (!inbox->entries && inbox->fd >= 0 && !inbox->is_closed)
        flag_set(inbox->fd, false);
    return entry;
}

/* Without memory, the sender's next entry is just not compared with this one. */
static void remember_latest(struct inbox *inbox, struct latest_entry *latest,
                            struct inbox_entry *entry)
{
    size_t size = strlen(entry->notification.sender) + 1;
    if (!latest && (latest = malloc(sizeof *latest + size))) {
        memcpy(latest->sender, entry->notification.sender, size);
        HASH_ADD_KEYPTR(hh, inbox->latest, latest->sender, size - 1, latest);
        if (!HASH_ADDED(latest, hh)) {
            free(latest);
            return;
        }
    }
    if (latest)
        latest->entry = entry;
}

static void start_collecting(struct inbox *inbox)
{
    inbox->is_collected = true;
    HASH_DESTROY_ALL(hh, inbox->latest, free);
}

static bool offer_uncollected(struct inbox *inbox, struct inbox_source *source,
                              struct inbox_entry *entry)
{
    const tl_notification *new = &entry->notification;
    struct latest_entry *latest;
    HASH_FIND_STR(inbox->latest, new->sender, latest);
    bool repeats = latest && latest->entry->notification.size == new->size &&
                   !memcmp(latest->entry->bytes, new->message, new->size);
    if (!repeats && !is_full(inbox)) {
        remember_latest(inbox, latest, entry);
        push(inbox, source, entry);
        return true;
    }
    free(entry);
    if (repeats) {
        latest->entry->unreleased = ++latest->entry->copies;
        inbox->waiting++;
        source->queued++;
    } else if (!inbox->refused++) {
        log_write(&inbox->context->log, LOG_WARN,
                  "nothing collects notifications, and %zu wait; refusing more", inbox->count);
    }
    return repeats;
}

bool inbox_offer(struct inbox *inbox, struct inbox_source *source, struct inbox_entry *entry)
{
    if (!inbox->is_collected)
        return offer_uncollected(inbox, source, entry);
    /* Sources hold entries only while the inbox is full, so this overtakes none. */
    if (!is_full(inbox)) {
        push(inbox, source, entry);
        progress_wake_waiters(&inbox->context->progress);
        return true;
    }
    if (!source->held)
        DL_APPEND(inbox->holding, source);
    DL_APPEND(source->held, entry);
    source->held_count++;
    source->held_bytes += entry->notification.size;
    return true;
}

/* Sources take turns. */
static void release_held(struct inbox *inbox)
{
    while (inbox->holding && !is_full(inbox)) {
        struct inbox_source *source = inbox->holding;
        struct inbox_entry *entry = source->held;
        DL_DELETE(source->held, entry);
        source->held_count--;
        source->held_bytes -= entry->notification.size;
        DL_DELETE(inbox->holding, source);
        if (source->held)
            DL_APPEND(inbox->holding, source);
        push(inbox, source, entry);
        source->released(source);
        progress_wake_waiters(&inbox->context->progress);
    }
}

void inbox_withdraw(struct inbox *inbox, struct inbox_source *source)
{
    if (source->held)
        DL_DELETE(inbox->holding, source);
    free_all(source->held);
    source->held = NULL;
}

void inbox_close(struct inbox *inbox)
{
    inbox->is_closed = true;
    if (inbox->fd >= 0)
        flag_set(inbox->fd, true);
    progress_wake_waiters(&inbox->context->progress);
}

void inbox_destroy(struct inbox *inbox)
{
    start_collecting(inbox);
    free_all(inbox->entries);
    fd_close(&inbox->fd);
}

static bool has_news(void *argument)
{
    const struct inbox *inbox = argument;
    return inbox->entries || inbox->is_closed;
}

tl_status inbox_take(struct inbox *inbox, struct outbox *local, int64_t timeout,
                     tl_notification **taken, size_t capacity, size_t *count)
{
    *count = 0;
    if (context_enter_any(inbox->context))
        return TL_ERR_CLOSED;
    start_collecting(inbox);
    progress_wait(&inbox->context->progress, has_news, inbox, timeout);
    bool has_any = inbox->entries;
    while (*count < capacity && inbox->entries)
        taken[(*count)++] = &pop(inbox)->notification;
    if (*count)
        local->wake(local);
    release_held(inbox);
    bool is_closed = inbox->is_closed;
    context_unlock(inbox->context);
    return has_any ? TL_OK : is_closed ? context_closed_error(inbox->context) : TL_PENDING;
}

tl_status inbox_fd(struct inbox *inbox, int *fd)
{
    tl_status status = context_enter(inbox->context);
    if (status)
        return status;
    if (inbox->fd < 0 && (inbox->fd = flag_open()) >= 0 && inbox->entries)
        flag_set(inbox->fd, true);
    if (inbox->fd < 0)
        status = FAIL(TL_ERR_SYSTEM, "cannot create a descriptor for notifications: %m");
    else
        start_collecting(inbox);
    *fd = inbox->fd;
    context_unlock(inbox->context);
    return status;
}
