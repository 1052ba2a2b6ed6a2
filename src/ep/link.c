/* The life of a link: its box, and its mapping of the peer's. */
#include "ep/link.h"

#include "agent/service.h"

#include <sys/mman.h>

#define GOODBYE_TIME SECOND
#define UNMAPPING_TIME (2 * SECOND)

_Static_assert(sizeof(struct box_head) <= BOX_HEAD_SIZE, "slots follow the head");

static tl_status open_with(tl_ep *ep, int rank, enum box_kind kind, struct link **result)
{
    struct link *link = calloc(1, sizeof *link);
    if (!link)
        return FAIL_NO_MEMORY("a link to a rank");
    link->rank = rank;
    link->box_kind = kind;
    uint32_t memory = kind == BOX_ON_GPU ? ep->config.memory : 0;
    tl_status status = ep->machine->take_box(ep, kind, &link->box);
    if (!status &&
        (status = tl_register(ep->agent, link->box, box_size(ep), memory, NULL, &link->box_id)))
        ep->machine->give_box(ep, kind, link->box);
    if (status)
        free(link);
    else
        *result = link;
    return status;
}

tl_status link_open(tl_ep *ep, int rank, struct link **link)
{
    return open_with(ep, rank, ep->gpu < 0 ? BOX_ON_HOST : BOX_ON_GPU, link);
}

tl_status link_pin_box(tl_ep *ep, struct link *link)
{
    struct link *other;
    tl_status status = open_with(ep, link->rank, BOX_PINNED, &other);
    if (status)
        return status;
    pthread_mutex_lock(&ep->linking);
    /* The peer may still have the old box mapped, so that retires as a link with nothing else. */
    struct link old = {.box = link->box, .box_kind = link->box_kind, .box_id = link->box_id};
    link->box = other->box;
    link->box_kind = other->box_kind;
    link->box_id = other->box_id;
    link->replaced_box = old.box_id;
    link->ready_from = 0;
    link->has_said_ready = false;
    *other = old;
    LL_PREPEND(ep->retired, other);
    pthread_mutex_unlock(&ep->linking);
    return TL_OK;
}

struct link *link_of(tl_ep *ep, int rank)
{
    pthread_mutex_lock(&ep->linking);
    struct link *link = ep->links[rank] && ep->links[rank]->is_met ? ep->links[rank] : NULL;
    pthread_mutex_unlock(&ep->linking);
    return link;
}

/* ---- Mapping ---- */

static tl_status map_gpu_box(const tl_ep *ep, struct link *link)
{
    /* Another GPU's stores to coarse-grained memory are not ordered within a kernel. */
    tl_gpu_info runtime;
    if (tl_gpu_describe(&runtime, sizeof runtime) || strcmp(runtime.runtime, "cuda") != 0)
        return FAIL(TL_ERR_UNSUPPORTED, "only CUDA ranks store into each other");
    struct pieces region = {.count = 1};
    region.at[0] = (struct piece){.key = link->their_box_id};
    struct window window;
    enum refusal refusal = borrower_map(link->borrower, &region, ep->gpu, &window);
    if (refusal == REFUSAL_UNMAPPED)
        return TL_ERR_UNSUPPORTED;
    if (refusal || window.size != box_size(ep))
        return FAIL(TL_ERR_STALE, "its box has gone");
    link->their_box = (char *)(uintptr_t)(window.address + window.shift);
    return TL_OK;
}

void link_map(tl_ep *ep, struct link *link, int64_t patience)
{
    tl_status status = agent_borrow_from(link->peer, patience, &link->borrower);
    if (!status && link->borrower)
        status = ep->gpu >= 0 ? map_gpu_box(ep, link)
                              : borrower_map_file(link->borrower, link->their_box_id, box_size(ep),
                                                  (void **)&link->their_box);
    if (status)
        log_write(&agent_context(ep->agent)->log, LOG_WARN,
                  "rank %d is on this host, but its messages will be copied: %s", link->rank,
                  tl_last_error());
    /* A GPU's loan stands for as long as the mapping, so its owner knows when the box is free. */
    if (ep->gpu < 0 || !link->their_box)
        link_release_loan(link);
}

void link_release_loan(struct link *link)
{
    borrower_close(link->borrower);
    link->borrower = NULL;
}

void link_unmap(tl_ep *ep, struct link *link)
{
    if (link->their_box && ep->gpu < 0)
        munmap(link->their_box, box_size(ep));
    link_release_loan(link);
    link->their_box = NULL;
}

struct ep_route link_route(const tl_ep *ep, const struct link *link)
{
    uint64_t first = box_slot_offset(ep, 0), second = box_slot_offset(ep, 1);
    struct ep_signals *signals = &ep->site.signals[link->rank];
    char *ours = link->box, *theirs = link->their_box;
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

static void stop_sending(struct link *link)
{
    for (size_t i = 0; i < COUNT_OF(link->sending); i++) {
        tl_transfer_release(link->sending[i]);
        link->sending[i] = NULL;
    }
}

void link_retire(tl_ep *ep, int rank)
{
    pthread_mutex_lock(&ep->linking);
    struct link *link = ep->links[rank];
    if (link) {
        link_forward(ep, link);
        ep->neighbours -= link->is_met && link->shares_cores;
        ep->unmapped -= link->is_met && !link->their_box;
    }
    tl_u64 gone = link ? ep->site.signals[rank].gone : 0;
    ep->links[rank] = NULL;
    pthread_mutex_unlock(&ep->linking);
    if (!link)
        return;
    link_unmap(ep, link);
    tl_transfer_release(link->invitation);
    tl_transfer_release(link->delay);
    link->is_awaited = link->is_met && !gone && link->known_state <= EP_MASKED;
    link->expiry = clock_now() + MAX(ep->config.timeout, GOODBYE_TIME);
    if (!link->is_awaited)
        stop_sending(link);
    /* One that seems dead may only be frozen, and would not connect again unless it were told. */
    if (link->peer && gone != EP_LEFT)
        link_notify(ep, link, NOTE_GOODBYE, link->is_awaited ? link->forwarded & ~EP_HELD_UP : 0,
                    &link->goodbye);
    pthread_mutex_lock(&ep->linking);
    LL_PREPEND(ep->retired, link);
    pthread_mutex_unlock(&ep->linking);
}

static bool has_ended(const struct link *link, tl_transfer *transfer, int64_t until)
{
    int64_t patience = link->is_awaited ? MAX(MIN(until, link->expiry) - clock_now(), 0) : 0;
    return !transfer || tl_transfer_wait(transfer, patience) != TL_PENDING ||
           clock_now() >= link->expiry;
}

static bool has_sent_all(const struct link *link, int64_t until)
{
    bool has_sent = true;
    for (size_t i = 0; i < COUNT_OF(link->sending) && has_sent; i++)
        has_sent = has_ended(link, link->sending[i], until);
    return has_sent;
}

static void drop_peer(struct link *link)
{
    stop_sending(link);
    tl_transfer_release(link->greeting);
    tl_transfer_release(link->goodbye);
    if (link->peer)
        tl_peer_remove(link->peer);
    tl_peer_release(link->peer);
    link->greeting = link->goodbye = NULL;
    link->peer = NULL;
    link->is_awaited = false;
}

static void try_to_free_box(tl_ep *ep, struct link *link, int64_t until)
{
    if (link->box &&
        (link->box_kind != BOX_ON_GPU ||
         agent_has_region_back(ep->agent, link->box_id, MAX(until - clock_now(), 0))) &&
        tl_deregister(ep->agent, link->box_id) != TL_ERR_BUSY) {
        ep->machine->give_box(ep, link->box_kind, link->box);
        link->box = NULL;
    }
}

static struct link *take_retired(tl_ep *ep)
{
    pthread_mutex_lock(&ep->linking);
    struct link *links = ep->retired;
    ep->retired = NULL;
    pthread_mutex_unlock(&ep->linking);
    return links;
}

void links_reap(tl_ep *ep, int64_t patience)
{
    int64_t until = clock_now() + patience;
    struct link *links = take_retired(ep), *link, *next, *kept = NULL;
    LL_FOREACH_SAFE(links, link, next)
    {
        if (has_sent_all(link, until) && has_ended(link, link->goodbye, until))
            drop_peer(link);
        /* Before it had our goodbye, a peer whose WRITE was refused would think us dead. */
        if (!link->is_awaited)
            try_to_free_box(ep, link, 0);
        if (link->box || link->peer)
            LL_PREPEND(kept, link);
        else
            free(link);
    }
    pthread_mutex_lock(&ep->linking);
    LL_CONCAT(ep->retired, kept);
    pthread_mutex_unlock(&ep->linking);
}

/* The links share each deadline, so that many frozen peers cost no more than one. */
void links_close(tl_ep *ep)
{
    struct link *links = take_retired(ep), *link, *next;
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
        try_to_free_box(ep, link, until);
        free(link);
    }
}
