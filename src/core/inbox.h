/* Notifications that have arrived and wait to be taken.
 *
 * When the inbox is full, an agent that has never asked for one drops the oldest. Any other holds
 * new ones at their source, unconfirmed, which stops the sender once its window is used up.
 */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

struct letter;

struct inbox_source {
    struct inbox_source *prev, *next;
    struct letter *held;
    size_t held_count, held_bytes;
    uint64_t queued; /* how many of its letters have joined the inbox */
    void (*released)(struct inbox_source *source); /* a held one has */
};

struct inbox {
    struct letter *letters;
    size_t count, bytes;
    struct inbox_source *holding;
    bool is_collected, is_closed;
    uint64_t dropped;
    int fd; /* made on first use */
};

/* The caller fills in `message`. NULL without memory. */
struct letter *letter_new(const char *sender, size_t size, void **message);
void letter_free(struct letter *letter);

void inbox_offer(tl_agent *agent, struct inbox_source *source, struct letter *letter);

/* Drops what the source holds; its sender was never told that those arrived. */
void inbox_withdraw(struct inbox *inbox, struct inbox_source *source);

void inbox_close(tl_agent *agent);
void inbox_destroy(struct inbox *inbox);
