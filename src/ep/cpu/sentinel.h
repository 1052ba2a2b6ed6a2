/* Tells peers on this host at once that the process has died.
 *
 * The kernel closes a dying process's sockets only after freeing its memory, which takes seconds
 * for a model's weights. It marks each thread's robust futexes before that. So an otherwise idle
 * thread owns a robust futex in each link's buffer.
 */
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <towline/towline.h>

struct robust_futex {
    struct robust_list entry;
    atomic_uint owner;
};

struct sentinel {
    struct robust_list_head futexes;
    /* Oldest first. A peer's WRITE can corrupt an entry, so only the kernel follows its links. */
    struct robust_futex *listed[ROBUST_LIST_LIMIT];
    size_t count;
    pthread_t thread;
    sem_t has_started, may_end;
    unsigned id; /* the thread's id, or 0 */
};

tl_status sentinel_start(struct sentinel *sentinel, const cpu_set_t *cores);
void sentinel_stop(struct sentinel *sentinel);

/* One thread at a time makes these two calls. */
void sentinel_add(struct sentinel *sentinel, struct robust_futex *futex);
void sentinel_remove(struct sentinel *sentinel, const struct robust_futex *futex);

static inline bool robust_futex_owner_died(const struct robust_futex *futex)
{
    return futex->owner & FUTEX_OWNER_DIED;
}
