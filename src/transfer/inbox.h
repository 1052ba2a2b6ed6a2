/* Notifications that have arrived and wait to be taken. None is dropped once it has been
 * acknowledged.
 *
 * An agent that has asked for notifications is expected to ask again. When its backlog is full, new
 * ones are held at their source, unacknowledged, which stops the sender once its window is used up.
 * An agent that has never asked may never do so, and must not stop its peers. It keeps a sender's
 * repeats as a count, takes far more than the backlog, and refuses the rest.
 */
#pragma once

#include "loop/context.h"

#define UNCOLLECTED_COUNT (1 << 20)
#define UNCOLLECTED_MIB 256

struct inbox_entry;
struct outbox;

/* One sender's place in the inbox. */
struct inbox_source {
    struct inbox_source *prev, *next;
    struct inbox_entry *held;
    size_t held_count, held_bytes;
    uint64_t queued; /* how many of its entries have joined the inbox */
    void (*released)(struct inbox_source *source); /* a held entry has joined it */
};

struct inbox {
    struct context *context;
    struct inbox_entry *entries;
    size_t count, bytes;         /* of those */
    uint64_t waiting;            /* with their repeats */
    struct latest_entry *latest; /* by sender, until the agent first asks */
    struct inbox_source *holding;
    bool is_collected, is_closed;
    uint64_t refused;
    int fd; /* made on first use */
};

/* The caller fills in `message`, and offers the entry or frees it. NULL without memory. */
struct inbox_entry *inbox_entry_new(const char *sender, size_t size, void **message);

/* Takes the entry. False if it is refused. */
bool inbox_offer(struct inbox *inbox, struct inbox_source *source, struct inbox_entry *entry);

/* Whether inbox_offer() would hold an entry at its source. */
bool inbox_pushes_back(const struct inbox *inbox);

/* Drops the entries that the source holds, whose sender was never told that they arrived. */
void inbox_withdraw(struct inbox *inbox, struct inbox_source *source);

/* tl_notification_take() and tl_notification_fd(), called without the lock. Taking makes room, so
 * it wakes `local`, the outbox of the agent's notifications to itself. */
tl_status inbox_take(struct inbox *inbox, struct outbox *local, int64_t timeout,
                     tl_notification **taken, size_t capacity, size_t *count);
tl_status inbox_fd(struct inbox *inbox, int *fd);

void inbox_close(struct inbox *inbox);
void inbox_destroy(struct inbox *inbox);
