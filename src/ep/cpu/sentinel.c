#include "ep/cpu/sentinel.h"

#include "platform/system.h"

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
    sign->owner = sentinel->id;
    sign->entry.next = sentinel->signs.list.next;
    __atomic_store_n(&sentinel->signs.list.next, &sign->entry, __ATOMIC_RELEASE);
}

void sentinel_remove(struct sentinel *sentinel, const struct life_sign *sign)
{
    struct robust_list *before = &sentinel->signs.list;
    while (before->next != &sign->entry)
        before = before->next;
    before->next = sign->entry.next;
}
