#include "region/registry.h"

#define KEEP_FOR (60 * SECOND)
#define EXPIRY_SLACK (5 * SECOND) /* so that one wake-up forgets many */

struct ended_lease {
    uint64_t key;
    int64_t released_at;
    tl_lease_state outcome;
    UT_hash_handle hh;
};

static void forget_oldest(struct ended_leases *ended)
{
    struct ended_lease *oldest = ended->by_key;
    assert(!oldest->hh.prev);
    HASH_DEL(ended->by_key, oldest);
    free(oldest);
}

static void expire(struct timer *timer)
{
    struct registry *registry = CONTAINER_OF(timer, struct registry, ended_leases.expiry);
    struct ended_leases *ended = &registry->ended_leases;
    int64_t now = clock_now();
    while (ended->by_key && now - ended->by_key->released_at >= KEEP_FOR)
        forget_oldest(ended);
    if (ended->by_key)
        timer_start(&registry->context->progress.timers, timer,
                    ended->by_key->released_at + KEEP_FOR + EXPIRY_SLACK);
}

void ended_leases_add(struct registry *registry, uint64_t key, tl_lease_state outcome)
{
    struct ended_leases *ended = &registry->ended_leases;
    if (HASH_COUNT(ended->by_key) >= TL_MAX_LEASES)
        forget_oldest(ended);
    struct ended_lease *lease =
        registry->context->state == CONTEXT_OPEN ? HASH_ADD_NEW(ended->by_key, key, key) : NULL;
    if (!lease)
        return;
    lease->released_at = clock_now();
    lease->outcome = outcome;
    ended->expiry.fire = expire;
    if (!ended->expiry.running)
        expire(&ended->expiry);
}

tl_lease_state ended_leases_find(const struct registry *registry, uint64_t key)
{
    const struct ended_lease *lease;
    HASH_FIND(hh, registry->ended_leases.by_key, &key, sizeof key, lease);
    return lease ? lease->outcome : TL_LEASE_LIVE;
}

void ended_leases_clear(struct registry *registry)
{
    timer_stop(&registry->context->progress.timers, &registry->ended_leases.expiry);
    HASH_DESTROY_ALL(hh, registry->ended_leases.by_key, free);
}
