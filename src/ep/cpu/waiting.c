#include "ep/cpu/waiting.h"

#include "ep/link.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Waking a core that has gone idle takes a good part of this. */
#define SPIN_TIME (300 * MICROSECOND)
/* A yield that lasts this long gave the core to work that does not give it back. */
#define LONG_YIELD MILLISECOND
#define YIELD_BAN 64 /* times what that yield cost */
#define CHECK_INTERVAL (10 * MILLISECOND)

/* A link that steps use stays in place, because disconnecting is a call too. */
static struct link *link_to(const struct ep_site *site, tl_u32 peer)
{
    return peer == site->rank ? NULL : ((tl_ep *)site->group)->links[peer];
}

/* Only a change is written, because the peer reads this cache line for each message. */
static void tell_core(struct box_head *ours)
{
    int core = sched_getcpu() + 1;
    if (ours->core != core)
        ours->core = core;
}

/* A futex is the stamp's low half. The stamp and the sleeper's flag are sequentially consistent, so
 * either the sleeper sees the stamp or the publisher sees the flag. */
void ep_publish(const struct ep_site *site, tl_u32 peer, tl_u64 stamp)
{
    tl_ep *ep = site->group;
    struct link *link = link_to(site, peer);
    tl_u64 *word = site->pairs[peer].route.out_word;
    __atomic_store_n(word, stamp, __ATOMIC_SEQ_CST);
    if (link && !link->their_box) {
        pthread_mutex_lock(&ep->linking);
        link_forward(ep, link);
        pthread_mutex_unlock(&ep->linking);
    } else if (link) {
        tell_core((struct box_head *)link->box);
        if (((const struct box_head *)link->their_box)->is_asleep)
            syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0);
    }
}

static bool has_reached(const tl_u64 *word, tl_u64 wanted)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE) >= wanted;
}

static bool spin(const tl_u64 *word, tl_u64 wanted, int64_t until)
{
    for (; !has_reached(word, wanted); cpu_relax()) {
        if (clock_now() >= until)
            return false;
    }
    return true;
}

/* Ranks pass a core among themselves more cheaply by yielding than by sleeping. Anything else would
 * keep it for a whole time slice, so one long yield stops the next ones for a while. */
static bool yield(tl_ep *ep, const tl_u64 *word, tl_u64 wanted, int64_t now, int64_t until)
{
    while (now >= ep->no_yield_until && now < until && !has_reached(word, wanted)) {
        int64_t before = now;
        sched_yield();
        now = clock_now();
        if (now - before >= LONG_YIELD)
            ep->no_yield_until = now + MIN(YIELD_BAN * (now - before), SECOND);
    }
    return has_reached(word, wanted);
}

/* Waits without sleeping, for as long as that pays. False if the stamp has not come. */
static bool stay_awake(tl_ep *ep, const struct link *link, const tl_u64 *word, tl_u64 wanted,
                       int64_t until)
{
    int64_t now = clock_now();
    until = MIN(until, now + SPIN_TIME);
    if (ep->neighbours >= ep->core_count)
        return yield(ep, word, wanted, now, until);
    /* A peer that is queued on this core cannot answer until we leave it. */
    const struct box_head *theirs = (const struct box_head *)link->their_box;
    return theirs->core != sched_getcpu() + 1 && spin(word, wanted, until);
}

static void sleep_on(const struct link *link, const tl_u64 *word, tl_u64 wanted, int64_t timeout)
{
    struct box_head *ours = (struct box_head *)link->box;
    struct timespec relative = clock_timespec(timeout);
    ours->is_asleep = true;
    tl_u64 seen = __atomic_load_n(word, __ATOMIC_SEQ_CST);
    if (seen < wanted)
        syscall(SYS_futex, word, FUTEX_WAIT, (uint32_t)seen, &relative, NULL, 0);
    ours->is_asleep = false;
}

static bool is_interrupted(tl_ep *ep)
{
    const tl_ep_config *config = &ep->config;
    if (!ep->was_interrupted && config->is_interrupted)
        ep->was_interrupted = config->is_interrupted(config->argument);
    return ep->was_interrupted |= ep->is_closing;
}

/* Why to stop waiting, or 0. */
static tl_u32 look_around(tl_ep *ep, tl_u32 peer, bool is_late)
{
    ep_check_links(ep);
    tl_u64 gone = __atomic_load_n(&ep->site.signals[peer].gone, __ATOMIC_ACQUIRE);
    return gone ? (tl_u32)gone : is_interrupted(ep) ? EP_INTERRUPTED : is_late ? EP_TIMED_OUT : 0;
}

tl_u32 ep_await(const struct ep_site *site, tl_u32 peer, tl_u64 wanted, tl_u64 deadline)
{
    tl_ep *ep = site->group;
    const tl_u64 *word = site->pairs[peer].route.in_word;
    if (has_reached(word, wanted))
        return 0;
    const struct link *link = link_to(site, peer);
    int64_t until = (int64_t)deadline;
    if (link->their_box && stay_awake(ep, link, word, wanted, until))
        return 0;
    int64_t now = clock_now(), next_look = ep->was_interrupted ? now : now + CHECK_INTERVAL;
    for (; !has_reached(word, wanted); now = clock_now()) {
        if (now >= MIN(next_look, until) ||
            __atomic_load_n(&site->signals[peer].gone, __ATOMIC_RELAXED)) {
            tl_u32 loss = look_around(ep, peer, now >= until);
            if (loss)
                return has_reached(word, wanted) ? 0 : loss;
            next_look = now + CHECK_INTERVAL;
        } else if (link->their_box) {
            sleep_on(link, word, wanted, MIN(next_look, until) - now);
        } else {
            /* A thread that connects may take the notification that we wait for. */
            ep_take_notes(ep, MIN(MIN(next_look, until) - now,
                                  ep->is_meeting ? MILLISECOND / 4 : CHECK_INTERVAL));
        }
    }
    return 0;
}
