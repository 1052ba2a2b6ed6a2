/* Opening, mapping and retiring links. */
#include "ep/link.h"

#include <sys/mman.h>

#define GOODBYE_TIME SECOND
#define UNMAPPING_TIME (2 * SECOND)

_Static_assert(sizeof(struct buffer_header) <= BUFFER_HEADER_SIZE, "slots follow the head");

tl_status link_open(tl_ep *ep, int rank, enum buffer_kind kind, struct ep_link **result)
{
    struct ep_link *link = calloc(1, sizeof *link);
    if (!link)
        return FAIL_NO_MEMORY("a link to a rank");
    link->rank = rank;
    link->buffer_kind = kind;
    uint32_t memory = kind == BUFFER_ON_GPU ? ep->config.memory : 0;
    tl_status status = ep->backend->acquire_buffer(ep, kind, &link->buffer);
    if (!status && (status = tl_register(ep->agent, link->buffer, link_buffer_size(ep), memory,
                                         NULL, &link->buffer_id)))
        ep->backend->release_buffer(ep, kind, link->buffer, false);
    if (status)
        free(link);
    else
        *result = link;
    return status;
}

tl_status link_pin_buffer(tl_ep *ep, struct ep_link *link)
{
    struct ep_link *other;
    tl_status status = link_open(ep, link->rank, BUFFER_PINNED, &other);
    if (status)
        return status;
    pthread_mutex_lock(&ep->link_lock);
    /* The peer may still map the old buffer, so it retires in a link of its own. */
    struct ep_link old = {
        .buffer = link->buffer, .buffer_kind = link->buffer_kind, .buffer_id = link->buffer_id};
    link->buffer = other->buffer;
    link->buffer_kind = other->buffer_kind;
    link->buffer_id = other->buffer_id;
    link->replaced_buffer = old.buffer_id;
    link->ready_from = 0;
    link->has_sent_ready = link->may_stay_mapped = false;
    *other = old;
    LL_PREPEND(ep->retired, other);
    pthread_mutex_unlock(&ep->link_lock);
    return TL_OK;
}

struct ep_link *link_find(tl_ep *ep, int rank, bool is_connected)
{
    pthread_mutex_lock(&ep->link_lock);
    struct ep_link *link =
        ep->links[rank] && ep->links[rank]->is_connected == is_connected ? ep->links[rank] : NULL;
    pthread_mutex_unlock(&ep->link_lock);
    return link;
}

/* ---- Mapping ---- */

static tl_status map_gpu_buffer(const tl_ep *ep, struct ep_link *link)
{
    struct pieces region = {.count = 1};
    region.at[0] = (struct piece){.key = link->remote_buffer_id};
    struct window window;
    enum refusal refusal = borrower_map(link->borrower, &region, ep->gpu, &window);
    if (refusal == REFUSAL_UNMAPPED)
        return TL_ERR_UNSUPPORTED;
    if (refusal || window.size != link_buffer_size(ep))
        return FAIL(TL_ERR_STALE, "its buffer has gone");
    link->remote_buffer = (char *)(uintptr_t)(window.address + window.shift);
    return TL_OK;
}

void link_map(tl_ep *ep, struct ep_link *link, int64_t patience)
{
    tl_status status =
        agent_borrow_from(link->peer, region_has_fabric(link->peer, link->remote_buffer_id),
                          patience, &link->borrower);
    if (!status && link->borrower)
        status = ep->gpu >= 0
                     ? map_gpu_buffer(ep, link)
                     : borrower_map_file(link->borrower, link->remote_buffer_id,
                                         link_buffer_size(ep), (void **)&link->remote_buffer);
    bool is_remote = link->borrower && borrower_is_remote(link->borrower);
    if (status)
        log_write(&agent_context(ep->agent)->log, is_remote ? LOG_INFO : LOG_WARN,
                  "rank %d %s, but its messages will be copied: %s", link->rank,
                  is_remote ? "has fabric handles" : "is on this host", tl_last_error());
    link->is_remote = is_remote;
    link->may_stay_mapped =
        link->remote_buffer && region_has_fabric(tl_agent_self(ep->agent), link->buffer_id);
    /* A GPU mapping keeps its borrower open, so that the owner knows when the buffer is free. */
    if (ep->gpu < 0 || !link->remote_buffer)
        link_close_borrower(link);
}

void link_close_borrower(struct ep_link *link)
{
    borrower_close(link->borrower);
    link->borrower = NULL;
}

void link_unmap(tl_ep *ep, struct ep_link *link)
{
    if (link->remote_buffer && ep->gpu < 0)
        munmap(link->remote_buffer, link_buffer_size(ep));
    link_close_borrower(link);
    link->remote_buffer = NULL;
}

struct ep_route link_route(const tl_ep *ep, const struct ep_link *link)
{
    uint64_t first = buffer_slot_offset(ep, 0), second = buffer_slot_offset(ep, 1);
    struct ep_signals *signals = &ep->context.signals[link->rank];
    char *ours = link->buffer, *theirs = link->remote_buffer;
    /* The peer cannot send to the slot that we send from until it has all of our message. */
    if (!theirs)
        return (struct ep_route){{ours + second, ours + first},
                                 {ours + first, ours + second},
                                 &signals->out_word,
                                 &signals->in_word};
    char *out = ep->gpu < 0 ? ours : theirs, *in = ep->gpu < 0 ? theirs : ours;
    return (struct ep_route){
        {out + first, out + second}, {in + first, in + second}, (tl_u64 *)out, (tl_u64 *)in};
}

/* ---- Retiring ---- */

static void stop_sending(struct ep_link *link)
{
    for (size_t i = 0; i < COUNT_OF(link->sending); i++)
        release_transfer(&link->sending[i]);
}

void link_retire(tl_ep *ep, int rank)
{
    pthread_mutex_lock(&ep->link_lock);
    struct ep_link *link = ep->links[rank];
    if (link) {
        link_forward(ep, link);
        ep->core_sharers -= link->is_connected && link->shares_cores;
        ep->unmapped -= link->is_connected && !link->remote_buffer;
    }
    tl_u64 gone = link ? ep->context.signals[rank].gone : 0;
    ep->links[rank] = NULL;
    pthread_mutex_unlock(&ep->link_lock);
    if (!link)
        return;
    link_unmap(ep, link);
    tl_transfer_release(link->first_hello);
    tl_transfer_release(link->delay);
    link->is_awaited = link->is_connected && !gone && link->known_state <= EP_MASKED;
    link->expiry = clock_now() + MAX(ep->config.timeout, GOODBYE_TIME);
    if (!link->is_awaited)
        stop_sending(link);
    /* A peer that seems dead may only be frozen, and needs the goodbye to connect again. */
    if (link->peer && gone != EP_LEFT)
        link_notify(ep, link, CONTROL_GOODBYE, link->is_awaited ? link->forwarded & ~EP_DELAYED : 0,
                    &link->goodbye);
    pthread_mutex_lock(&ep->link_lock);
    LL_PREPEND(ep->retired, link);
    pthread_mutex_unlock(&ep->link_lock);
}

static bool has_ended(const struct ep_link *link, tl_transfer *transfer, int64_t until)
{
    int64_t patience = link->is_awaited ? MAX(MIN(until, link->expiry) - clock_now(), 0) : 0;
    return !transfer || tl_transfer_wait(transfer, patience) != TL_PENDING ||
           clock_now() >= link->expiry;
}

static bool has_sent_all(const struct ep_link *link, int64_t until)
{
    bool has_sent = true;
    for (size_t i = 0; i < COUNT_OF(link->sending) && has_sent; i++)
        has_sent = has_ended(link, link->sending[i], until);
    return has_sent;
}

static void drop_peer(struct ep_link *link)
{
    stop_sending(link);
    release_transfer(&link->handshake);
    release_transfer(&link->goodbye);
    if (link->peer)
        tl_peer_remove(link->peer);
    tl_peer_release(link->peer);
    link->peer = NULL;
    link->is_awaited = false;
}

static void try_to_free_buffer(tl_ep *ep, struct ep_link *link, int64_t until)
{
    if (link->buffer &&
        (link->buffer_kind != BUFFER_ON_GPU ||
         agent_has_region_back(ep->agent, link->buffer_id, MAX(until - clock_now(), 0))) &&
        tl_deregister(ep->agent, link->buffer_id) != TL_ERR_BUSY) {
        ep->backend->release_buffer(ep, link->buffer_kind, link->buffer, link->may_stay_mapped);
        link->buffer = NULL;
    }
}

static struct ep_link *take_retired(tl_ep *ep)
{
    pthread_mutex_lock(&ep->link_lock);
    struct ep_link *links = ep->retired;
    ep->retired = NULL;
    pthread_mutex_unlock(&ep->link_lock);
    return links;
}

void links_reap(tl_ep *ep, int64_t patience)
{
    int64_t until = clock_now() + patience;
    struct ep_link *links = take_retired(ep), *link, *next, *kept = NULL;
    LL_FOREACH_SAFE(links, link, next)
    {
        if (has_sent_all(link, until) && has_ended(link, link->goodbye, until))
            drop_peer(link);
        /* If its WRITE were refused before our goodbye arrived, the peer would think us dead. */
        if (!link->is_awaited)
            try_to_free_buffer(ep, link, 0);
        if (link->buffer || link->peer)
            LL_PREPEND(kept, link);
        else
            free(link);
    }
    pthread_mutex_lock(&ep->link_lock);
    LL_CONCAT(ep->retired, kept);
    pthread_mutex_unlock(&ep->link_lock);
}

/* The peer's import keeps the pages for as long as its GPU may store into them. */
static void leave_buffer_to_peer(tl_ep *ep, struct ep_link *link)
{
    agent_abandon_region(ep->agent, link->buffer_id);
    ep->backend->release_buffer(ep, link->buffer_kind, link->buffer, true);
}

/* The links share each deadline, so that many frozen peers cost no more than one. */
void links_close(tl_ep *ep)
{
    struct ep_link *links = take_retired(ep), *link, *next;
    LL_FOREACH(links, link)
    has_sent_all(link, link->expiry);
    int64_t until = clock_now() + GOODBYE_TIME;
    LL_FOREACH(links, link)
    {
        has_ended(link, link->goodbye, until);
        drop_peer(link);
    }
    until = clock_now() + UNMAPPING_TIME;
    LL_FOREACH_SAFE(links, link, next)
    {
        if (link->buffer && link->may_stay_mapped && link->is_remote)
            leave_buffer_to_peer(ep, link);
        else
            try_to_free_buffer(ep, link, until);
        free(link);
    }
}
