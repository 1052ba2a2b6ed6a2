#include "agent/agent.h"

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
    HASH_DEL(ended->by_key, oldest); /* NOLINT(clang-analyzer-unix.Malloc) */
    free(oldest);
}

static void expire(struct timer *timer)
{
    tl_agent *agent = CONTAINER_OF(timer, tl_agent, ended_leases.expiry);
    struct ended_leases *ended = &agent->ended_leases;
    int64_t now = clock_now();
    while (ended->by_key && now - ended->by_key->released_at >= KEEP_FOR)
        forget_oldest(ended);
    if (ended->by_key)
        timer_start(&agent->progress.timers, timer,
                    ended->by_key->released_at + KEEP_FOR + EXPIRY_SLACK);
}

void ended_leases_add(tl_agent *agent, uint64_t key, tl_lease_state outcome)
{
    struct ended_leases *ended = &agent->ended_leases;
    if (HASH_COUNT(ended->by_key) >= TL_MAX_LEASES)
        forget_oldest(ended);
    struct ended_lease *lease = agent->state == AGENT_OPEN ? malloc(sizeof *lease) : NULL;
    if (!lease)
        return;
    *lease = (struct ended_lease){key, clock_now(), outcome};
    HASH_ADD(hh, ended->by_key, key, sizeof key, lease);
    if (!HASH_ADDED(lease, hh))
        free(lease);
    ended->expiry.fire = expire;
    if (!ended->expiry.running)
        expire(&ended->expiry);
}

tl_lease_state ended_leases_find(const tl_agent *agent, uint64_t key)
{
    const struct ended_lease *lease;
    HASH_FIND(hh, agent->ended_leases.by_key, &key, sizeof key, lease);
    return lease ? lease->outcome : TL_LEASE_LIVE;
}

void ended_leases_clear(tl_agent *agent)
{
    timer_stop(&agent->progress.timers, &agent->ended_leases.expiry);
    while (agent->ended_leases.by_key)
        forget_oldest(&agent->ended_leases);
}
