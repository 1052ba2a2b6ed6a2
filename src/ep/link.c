/* The life of a link: its box, and its mapping of the peer's. */
#include "ep/link.h"

#include "core/gpu/borrower.h"
#include "core/gpu/lender.h"
#include "core/peer.h"

#include <sys/mman.h>

#define GOODBYE_TIME SECOND

_Static_assert(sizeof(struct box_head) <= BOX_HEAD_SIZE, "slots follow the head");

tl_status link_open(tl_ep *ep, int rank, struct link **result)
{
    struct link *link = calloc(1, sizeof *link);
    if (!link)
        return FAIL_NO_MEMORY("a link to a rank");
    link->rank = rank;
    tl_status status = ep->machine->take_box(ep, &link->box);
    if (!status && (status = tl_register(ep->agent, link->box, box_size(ep), ep->config.memory,
                                         NULL, &link->box_id)))
        ep->machine->give_box(ep, link->box);
    if (status)
        free(link);
    else
        *result = link;
    return status;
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
    tl_status status = borrower_open_to(link->peer, patience, &link->borrower);
    if (!status && link->borrower)
        status = ep->gpu >= 0 ? map_gpu_box(ep, link)
                              : borrower_map_file(link->borrower, link->their_box_id, box_size(ep),
                                                  (void **)&link->their_box);
    if (status)
        log_write(&ep->agent->log, LOG_WARN,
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

/* A peer that answered our last call may not have our half of it yet. */
static void say_goodbye(const tl_ep *ep, struct link *link, bool is_alive)
{
    int64_t until = clock_now() + (is_alive ? MAX(ep->config.timeout, GOODBYE_TIME) : 0);
    tl_transfer *const last[] = {link->greeting, link->sending[0], link->sending[1],
                                 link->sending[2]};
    for (size_t i = 0; i < COUNT_OF(last); i++) {
        if (last[i])
            tl_transfer_wait(last[i], MAX(until - clock_now(), 0));
        tl_transfer_release(last[i]);
    }
    tl_transfer *goodbye = NULL;
    if (link->peer && link_notify(ep, link, NOTE_GOODBYE, 0, &goodbye) == TL_OK)
        tl_transfer_wait(goodbye, is_alive ? GOODBYE_TIME : 0);
    tl_transfer_release(goodbye);
}

void link_retire(tl_ep *ep, int rank)
{
    pthread_mutex_lock(&ep->linking);
    struct link *link = ep->links[rank];
    bool is_alive =
        link && link->is_met && !ep->site.signals[rank].gone && link->known_state <= EP_MASKED;
    if (link)
        link_forward(ep, link);
    ep->links[rank] = NULL;
    pthread_mutex_unlock(&ep->linking);
    if (!link)
        return;
    link_unmap(ep, link);
    say_goodbye(ep, link, is_alive);
    tl_transfer_release(link->invitation);
    tl_transfer_release(link->delay);
    if (link->peer)
        tl_peer_remove(link->peer);
    tl_peer_release(link->peer);
    pthread_mutex_lock(&ep->linking);
    LL_PREPEND(ep->retired, link);
    pthread_mutex_unlock(&ep->linking);
}

static bool is_unmapped(tl_agent *agent, tl_region_id box, int64_t until)
{
    if (agent_enter(agent))
        return false;
    bool is_returned = lenders_have_back(agent, box, MAX(until - clock_now(), 0));
    agent_unlock(agent);
    return is_returned;
}

void links_reap(tl_ep *ep, int64_t patience)
{
    int64_t until = clock_now() + patience;
    pthread_mutex_lock(&ep->linking);
    struct link *link = ep->retired, *kept = NULL;
    ep->retired = NULL;
    pthread_mutex_unlock(&ep->linking);
    for (struct link *next; link; link = next) {
        next = link->next;
        bool is_free = ep->gpu < 0 || is_unmapped(ep->agent, link->box_id, until);
        if (is_free && tl_deregister(ep->agent, link->box_id) != TL_ERR_BUSY) {
            ep->machine->give_box(ep, link->box);
            free(link);
        } else {
            LL_PREPEND(kept, link);
        }
    }
    pthread_mutex_lock(&ep->linking);
    LL_CONCAT(ep->retired, kept);
    pthread_mutex_unlock(&ep->linking);
}
