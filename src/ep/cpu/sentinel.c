#include "ep/cpu/sentinel.h"

#include "platform/system.h"
#include "platform/util.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Where the kernel has no such lists, a death shows only when the sockets close. */
static void *run(void *argument)
{
    struct sentinel *sentinel = argument;
    sentinel->id = (unsigned)syscall(SYS_gettid);
    syscall(SYS_set_robust_list, &sentinel->signs, sizeof sentinel->signs);
    sem_post(&sentinel->has_started);
    while (sem_wait(&sentinel->may_end))
        ;
    return NULL;
}

tl_status sentinel_start(struct sentinel *sentinel, const cpu_set_t *cores)
{
    sentinel->signs =
        (struct robust_list_head){{&sentinel->signs.list}, offsetof(struct life_sign, owner)};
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

void sentinel_add(struct sentinel *sentinel, struct life_sign *sign)
{
    if (sentinel->count == COUNT_OF(sentinel->listed)) /* the kernel reads no more */
        return;
    sentinel->listed[sentinel->count++] = sign;
    sign->owner = sentinel->id;
    sign->entry.next = sentinel->signs.list.next;
    __atomic_store_n(&sentinel->signs.list.next, &sign->entry, __ATOMIC_RELEASE);
}

void sentinel_remove(struct sentinel *sentinel, const struct life_sign *sign)
{
    struct life_sign **listed = sentinel->listed;
    size_t place = 0;
    while (place < sentinel->count && listed[place] != sign)
        place++;
    if (place == sentinel->count)
        return;
    size_t newer = --sentinel->count - place;
    struct robust_list *head = &sentinel->signs.list;
    (newer ? &listed[place + 1]->entry : head)->next = place ? &listed[place - 1]->entry : head;
    memmove(listed + place, listed + place + 1, newer * sizeof(struct life_sign *));
}
