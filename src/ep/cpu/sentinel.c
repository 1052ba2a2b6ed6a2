#include "ep/cpu/sentinel.h"

#include "platform/system.h"
#include "platform/util.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Without robust lists in the kernel, peers learn of a death when the sockets close. */
static void *run(void *argument)
{
    struct sentinel *sentinel = argument;
    sentinel->id = (unsigned)syscall(SYS_gettid);
    syscall(SYS_set_robust_list, &sentinel->futexes, sizeof sentinel->futexes);
    sem_post(&sentinel->has_started);
    while (sem_wait(&sentinel->may_end))
        ;
    return NULL;
}

tl_status sentinel_start(struct sentinel *sentinel, const cpu_set_t *cores)
{
    sentinel->futexes =
        (struct robust_list_head){{&sentinel->futexes.list}, offsetof(struct robust_futex, owner)};
    sem_init(&sentinel->has_started, 0, 0);
    sem_init(&sentinel->may_end, 0, 0);
    tl_status status = system_start_thread(&sentinel->thread, cores, run, sentinel);
    while (!status && sem_wait(&sentinel->has_started))
        ;
    return status;
}

void sentinel_stop(struct sentinel *sentinel)
{
    if (!sentinel->id)
        return;
    sem_post(&sentinel->may_end);
    pthread_join(sentinel->thread, NULL);
}

/* The kernel may walk the list at any moment, so each change is one store. */

void sentinel_add(struct sentinel *sentinel, struct robust_futex *futex)
{
    if (sentinel->count == COUNT_OF(sentinel->listed)) /* the kernel reads no more */
        return;
    sentinel->listed[sentinel->count++] = futex;
    futex->owner = sentinel->id;
    futex->entry.next = sentinel->futexes.list.next;
    __atomic_store_n(&sentinel->futexes.list.next, &futex->entry, __ATOMIC_RELEASE);
}

void sentinel_remove(struct sentinel *sentinel, const struct robust_futex *futex)
{
    struct robust_futex **listed = sentinel->listed;
    size_t position = 0;
    while (position < sentinel->count && listed[position] != futex)
        position++;
    if (position == sentinel->count)
        return;
    size_t newer = --sentinel->count - position;
    struct robust_list *head = &sentinel->futexes.list;
    (newer ? &listed[position + 1]->entry : head)->next =
        position ? &listed[position - 1]->entry : head;
    memmove(listed + position, listed + position + 1, newer * sizeof(struct robust_futex *));
}
