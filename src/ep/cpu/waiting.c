/* How CPU steps publish a sequence number to a peer, and wait for the peer's. */
#include "ep/link.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Waking a core that has gone idle takes a good part of this. */
#define SPIN_TIME (300 * MICROSECOND)
/* A yield that lasts this long gave the core to work that does not give it back. */
#define LONG_YIELD MILLISECOND
#define YIELD_BACKOFF 64 /* times what that yield cost */
#define CHECK_INTERVAL (10 * MILLISECOND)

/* Needs no lock: disconnecting takes `call_lock`, so it cannot run during a step. */
static struct ep_link *link_to(const struct ep_context *context, tl_u32 peer)
{
    return peer == context->rank ? NULL : ((tl_ep *)context->group)->links[peer];
}

/* Only a change is written, because the peer reads this cache line for each message. */
static void publish_core(struct buffer_header *ours)
{
    int core = sched_getcpu() + 1;
    if (ours->core != core)
        ours->core = core;
}

/* The futex word is the sequence number's low half. That and `is_asleep` are sequentially
 * consistent, so either the sleeper sees the new number or the publisher sees the flag. */
void ep_publish(const struct ep_context *context, tl_u32 peer, tl_u64 sequence)
{
    tl_ep *ep = context->group;
    struct ep_link *link = link_to(context, peer);
    tl_u64 *word = context->pairs[peer].route.out_word;
    __atomic_store_n(word, sequence, __ATOMIC_SEQ_CST);
    if (link && !link->remote_buffer) {
        pthread_mutex_lock(&ep->link_lock);
        link_forward(ep, link);
        pthread_mutex_unlock(&ep->link_lock);
    } else if (link) {
        publish_core((struct buffer_header *)link->buffer);
        if (((const struct buffer_header *)link->remote_buffer)->is_asleep)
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

/* Ranks pass a core among themselves more cheaply by yielding than by sleeping. Other work would
 * keep the core for a whole time slice, so one long yield stops the next ones for a while. */
static bool yield(tl_ep *ep, const tl_u64 *word, tl_u64 wanted, int64_t now, int64_t until)
{
    while (now >= ep->no_yield_until && now < until && !has_reached(word, wanted)) {
        int64_t before = now;
        sched_yield();
        now = clock_now();
        if (now - before >= LONG_YIELD)
            ep->no_yield_until = now + MIN(YIELD_BACKOFF * (now - before), SECOND);
    }
    return has_reached(word, wanted);
}

/* Spins or yields for up to SPIN_TIME. False if the sequence number has not arrived. */
static bool stay_awake(tl_ep *ep, const struct ep_link *link, const tl_u64 *word, tl_u64 wanted,
                       int64_t until)
{
    int64_t now = clock_now();
    until = MIN(until, now + SPIN_TIME);
    if (ep->core_sharers >= ep->core_count)
        return yield(ep, word, wanted, now, until);
    /* A peer that is queued on this core cannot answer until we leave it. */
    const struct buffer_header *theirs = (const struct buffer_header *)link->remote_buffer;
    return theirs->core != sched_getcpu() + 1 && spin(word, wanted, until);
}

static void sleep_on(const struct ep_link *link, const tl_u64 *word, tl_u64 wanted, int64_t timeout)
{
    struct buffer_header *ours = (struct buffer_header *)link->buffer;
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

/* The enum ep_state that ends the wait for the peer, or 0 to keep waiting. */
static tl_u32 check_peer(tl_ep *ep, tl_u32 peer, bool is_late)
{
    ep_check_links(ep);
    tl_u64 gone = __atomic_load_n(&ep->context.signals[peer].gone, __ATOMIC_ACQUIRE);
    return gone ? (tl_u32)gone : is_interrupted(ep) ? EP_INTERRUPTED : is_late ? EP_TIMED_OUT : 0;
}

tl_u32 ep_await(const struct ep_context *context, tl_u32 peer, tl_u64 wanted, tl_u64 deadline)
{
    tl_ep *ep = context->group;
    const tl_u64 *word = context->pairs[peer].route.in_word;
    if (has_reached(word, wanted))
        return 0;
    const struct ep_link *link = link_to(context, peer);
    int64_t until = (int64_t)deadline;
    if (link->remote_buffer && stay_awake(ep, link, word, wanted, until))
        return 0;
    int64_t now = clock_now(), next_check = ep->was_interrupted ? now : now + CHECK_INTERVAL;
    for (; !has_reached(word, wanted); now = clock_now()) {
        if (now >= MIN(next_check, until) ||
            __atomic_load_n(&context->signals[peer].gone, __ATOMIC_RELAXED)) {
            tl_u32 loss = check_peer(ep, peer, now >= until);
            if (loss)
                return has_reached(word, wanted) ? 0 : loss;
            next_check = now + CHECK_INTERVAL;
        } else if (link->remote_buffer) {
            sleep_on(link, word, wanted, MIN(next_check, until) - now);
        } else {
            /* A thread that connects may take the notification that we wait for. */
            ep_poll_notifications(ep, MIN(MIN(next_check, until) - now,
                                          ep->is_connecting ? MILLISECOND / 4 : CHECK_INTERVAL));
        }
    }
    return 0;
}
