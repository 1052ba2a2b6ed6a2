#include "discovery/listener/lookup.h"

#include "platform/system.h"
#include "transport/tcp/ports.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

struct lookup {
    atomic_int references;
    pthread_mutex_t lock;
    pthread_cond_t finished;
    tl_status status; /* under the lock; the next two are the thread's while it is TL_PENDING */
    struct address_list addresses;
    char failure[TL_MAX_MESSAGE + 1];
    char text[];
};

void lookup_release(struct lookup *lookup)
{
    if (--lookup->references)
        return;
    pthread_cond_destroy(&lookup->finished);
    free(lookup->addresses.at);
    free(lookup);
}

static void *run(void *argument)
{
    struct lookup *lookup = argument;
    tl_status status = ports_resolve(lookup->text, &lookup->addresses);
    snprintf(lookup->failure, sizeof lookup->failure, "%s", tl_last_error());
    pthread_mutex_lock(&lookup->lock);
    lookup->status = status;
    pthread_cond_signal(&lookup->finished);
    pthread_mutex_unlock(&lookup->lock);
    lookup_release(lookup);
    return NULL;
}

tl_status lookup_start(const char *text, const cpu_set_t *cores, struct lookup **result)
{
    size_t size = strlen(text) + 1;
    struct lookup *lookup = *result = malloc(sizeof *lookup + size);
    if (!lookup)
        return FAIL_NO_MEMORY("an address");
    *lookup = (struct lookup){2, PTHREAD_MUTEX_INITIALIZER, .status = TL_PENDING};
    memcpy(lookup->text, text, size);
    condition_init(&lookup->finished);
    pthread_t thread;
    if (address_has_name(text) && !system_start_thread(&thread, cores, run, lookup))
        pthread_detach(thread);
    else
        run(lookup);
    return TL_OK;
}

tl_status lookup_wait(struct lookup *lookup, int64_t until, struct address_list *addresses)
{
    pthread_mutex_lock(&lookup->lock);
    while (lookup->status == TL_PENDING && clock_now() < until)
        condition_wait(&lookup->finished, &lookup->lock, until);
    tl_status status = lookup->status;
    pthread_mutex_unlock(&lookup->lock);
    if (status == TL_PENDING)
        return status;
    if (status)
        return FAIL(status, "%s", lookup->failure);
    struct address_list old = *addresses;
    *addresses = lookup->addresses;
    lookup->addresses = old;
    return TL_OK;
}
