/* Telling peers on this host at once that the process has died.
 *
 * The kernel closes a dying process's sockets only after it has freed its memory, which takes
 * seconds for a model's weights. Before either, it marks the robust futexes of each thread. So a
 * thread that does nothing else owns one in each box.
 */
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <towline/towline.h>

struct life_sign {
    struct robust_list entry;
    atomic_uint owner;
};

struct sentinel {
    struct robust_list_head signs;
    /* Oldest first. A peer's WRITE can change a sign, so only the kernel follows their links. */
    struct life_sign *listed[ROBUST_LIST_LIMIT];
    size_t count;
    pthread_t thread;
    sem_t has_started, may_end;
    unsigned id; /* 0 unless it runs */
};

tl_status sentinel_start(struct sentinel *sentinel, const cpu_set_t *cores);
void sentinel_stop(struct sentinel *sentinel);

/* One thread at a time makes these two calls. */
void sentinel_add(struct sentinel *sentinel, struct life_sign *sign);
void sentinel_remove(struct sentinel *sentinel, const struct life_sign *sign);

static inline bool life_has_ended(const struct life_sign *sign)
{
    return sign->owner & FUTEX_OWNER_DIED;
}
