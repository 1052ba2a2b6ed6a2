/* Connecting two ranks.
 *
 * Each makes a box and sends a hello, which holds all that is needed to reach it. Whoever gets a
 * hello from a new box answers with its own, maps that box if it can, and says that it is ready. A
 * pair has met once each is ready for the other's current box. So one side's knowing the other is
 * enough, and what a dead rank left behind only wastes a greeting.
 *
 * If the two have not both mapped, a rank whose box is on a GPU replaces it by a pinned one, and
 * they meet again.
 */
#include "agent/service.h"
#include "ep/link.h"
#include "platform/patience.h"
#include "platform/text.h"

#include <inttypes.h>
#include <stdio.h>

#define VERSION 2
#define LOOK_INTERVAL MILLISECOND
#define MAPPING_TIME (10 * SECOND) /* during which nothing can interrupt the call */

static tl_status greet(const tl_ep *ep, const struct link *link, tl_peer *peer,
                       tl_transfer **transfer)
{
    struct ep_hello hello = {{NOTE_HELLO, ep->site.rank, link->box_id, 0, link->replaced_box},
                             VERSION,
                             ep->site.ranks,
                             (uint32_t)ep->config.experts,
                             link->box_kind,
                             ep->config.buffer_size};
    void *metadata;
    size_t size;
    tl_status status = tl_metadata_export_partial(ep->agent, &link->box_id, 1, &metadata, &size);
    if (status)
        return status;
    char *message = malloc(sizeof hello + size);
    if (message) {
        memcpy(message, &hello, sizeof hello);
        memcpy(message + sizeof hello, metadata, size);
        tl_transfer_release(*transfer);
        *transfer = NULL;
        status = tl_notify(peer, message, sizeof hello + size, transfer);
    }
    free(metadata);
    free(message);
    return message ? status : FAIL_NO_MEMORY("a greeting");
}

static tl_status check_agreement(const tl_ep *ep, const struct ep_hello *hello)
{
    const tl_ep_config *ours = &ep->config;
    if (hello->version != VERSION)
        return FAIL(TL_ERR_INVALID, "rank %u runs another version of Towline", hello->note.rank);
    if (hello->ranks == ep->site.ranks && hello->experts == (uint32_t)ours->experts &&
        hello->buffer_size == ours->buffer_size)
        return TL_OK;
    return FAIL(TL_ERR_INVALID,
                "rank %u has room for %u ranks of %u experts in %" PRIu64
                " bytes, and rank %d for %d of %d in %" PRIu64 "; they must agree",
                hello->note.rank, hello->ranks, hello->experts, hello->buffer_size, ours->rank,
                ours->ranks, ours->experts, ours->buffer_size);
}

static void forget_peer(tl_ep *ep, struct link *link, tl_peer *successor, tl_region_id its_box)
{
    link_unmap(ep, link);
    pthread_mutex_lock(&ep->linking);
    tl_peer *old = link->peer;
    link->peer = successor;
    link->their_box_id = its_box;
    link->has_said_ready = false;
    pthread_mutex_unlock(&ep->linking);
    if (old)
        tl_peer_remove(old);
    tl_peer_release(old);
}

static tl_status answer_hello(tl_ep *ep, struct link *link, const tl_notification *notification)
{
    struct ep_hello hello;
    if (notification->size < sizeof hello)
        return TL_OK;
    memcpy(&hello, notification->message, sizeof hello);
    if (hello.note.from_box == link->their_box_id || hello.note.from_box == link->hello.note.value)
        return TL_OK;
    tl_peer *peer;
    tl_status status =
        agent_add_unlisted_peer(ep->agent, (char *)notification->message + sizeof hello,
                                notification->size - sizeof hello, &peer);
    if (status)
        return status;
    forget_peer(ep, link, peer, hello.note.from_box);
    link->hello = hello;
    return greet(ep, link, peer, &link->greeting);
}

/* Our greeting has arrived, so that hello's sender lives, and will see any disagreement too. */
static tl_status get_ready(tl_ep *ep, struct link *link, int64_t until)
{
    tl_status status = check_agreement(ep, &link->hello);
    if (status)
        return status;
    if (link->hello.box_kind == link->box_kind && link->box_kind != BOX_PINNED)
        link_map(ep, link, MAX(MIN(until - clock_now(), MAPPING_TIME), LOOK_INTERVAL));
    link->has_said_ready = true;
    tl_transfer_release(link->greeting);
    link->greeting = NULL;
    return link_say_ready(ep, link);
}

/* Ends the meeting if both are ready, with boxes that will do. TL_PENDING if it goes on. */
static tl_status conclude(tl_ep *ep, struct link *link)
{
    pthread_mutex_lock(&ep->linking);
    bool are_ready = link->has_said_ready && link->ready_from == link->their_box_id;
    bool both_map = link->they_have_mapped && link->their_box;
    pthread_mutex_unlock(&ep->linking);
    if (!are_ready)
        return TL_PENDING;
    if (!both_map) {
        link_unmap(ep, link);
        if (link->box_kind == BOX_ON_GPU)
            return link_pin_box(ep, link) ?: greet(ep, link, link->peer, &link->greeting) ?: TL_PENDING;
        if (link->hello.box_kind == BOX_ON_GPU)
            return TL_PENDING;
    }
    pthread_mutex_lock(&ep->linking);
    link->is_met = true;
    ep->neighbours += link->shares_cores;
    ep->unmapped += !link->their_box;
    link_heed_goodbye(ep, link);
    pthread_mutex_unlock(&ep->linking);
    return TL_OK;
}

static tl_status advance(tl_ep *ep, struct link *link, int64_t until)
{
    /* First, because a peer that has met us may be greeting again, for another of its groups. */
    tl_status status = conclude(ep, link);
    if (status != TL_PENDING)
        return status;
    pthread_mutex_lock(&ep->linking);
    tl_notification *hello = ep->hellos[link->rank];
    ep->hellos[link->rank] = NULL;
    pthread_mutex_unlock(&ep->linking);
    status = hello ? answer_hello(ep, link, hello) : TL_OK;
    tl_notification_release(hello);
    if (status || !link->peer || link->has_said_ready ||
        tl_transfer_wait(link->greeting, 0) != TL_OK)
        return status;
    status = get_ready(ep, link, until) ?: conclude(ep, link);
    return status == TL_PENDING ? TL_OK : status;
}

static tl_status begin(tl_ep *ep, int rank, tl_peer *peer)
{
    struct link *link;
    tl_status status = link_open(ep, rank, &link);
    if (status)
        return status;
    pthread_mutex_lock(&ep->linking);
    struct ep_signals *signals = &ep->site.signals[rank]; /* a count may be writing the rest */
    signals->in_word = signals->out_word = signals->gone = 0;
    ep->links[rank] = link;
    pthread_mutex_unlock(&ep->linking);
    status = peer ? greet(ep, link, peer, &link->invitation) : TL_OK;
    return status == TL_ERR_STALE || status == TL_ERR_NOT_FOUND ? TL_OK : status;
}

/* The rank's link, if this call is still meeting it. */
static struct link *unmet(tl_ep *ep, int rank)
{
    pthread_mutex_lock(&ep->linking);
    struct link *link = ep->links[rank] && !ep->links[rank]->is_met ? ep->links[rank] : NULL;
    pthread_mutex_unlock(&ep->linking);
    return link;
}

static tl_status name_the_missing(tl_ep *ep, const tl_patience *patience)
{
    char missing[256] = "", cause[512] = "";
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        struct link *link = unmet(ep, rank);
        if (link)
            text_append(missing, sizeof missing, "%s%d", *missing ? ", " : "", rank);
        if (link && link->invitation && !*cause && tl_transfer_wait(link->invitation, 0) < 0)
            text_append(cause, sizeof cause, "; %s", tl_last_error());
    }
    return FAIL(TL_ERR_UNREACHABLE, "rank %s did not connect to rank %d within %g s%s", missing,
                ep->config.rank, clock_seconds(patience->timeout), cause);
}

static tl_status meet(tl_ep *ep, const int *ranks, size_t count, const tl_patience *patience)
{
    for (int64_t until = clock_after(clock_now(), patience->timeout);;) {
        size_t waiting = 0;
        for (size_t i = 0; i < count; i++) {
            struct link *link = unmet(ep, ranks[i]);
            tl_status status = link ? advance(ep, link, until) : TL_OK;
            if (status)
                return status;
            waiting += unmet(ep, ranks[i]) != NULL;
        }
        if (!waiting)
            return TL_OK;
        if (clock_now() >= until)
            return name_the_missing(ep, patience);
        if (ep->is_closing || patience_is_interrupted(patience))
            return FAIL(TL_ERR_CANCELLED, "connecting was interrupted");
        ep_take_notes(ep, LOOK_INTERVAL);
    }
}

static tl_status check_ranks(tl_ep *ep, const int *ranks, size_t count)
{
    if (ep->is_closing)
        return ep_closed_error(ep);
    ep_check_links(ep);
    for (size_t i = 0; i < count; i++) {
        tl_status status = ep_check_rank(ep, ranks[i]);
        if (status)
            return status;
        if (link_of(ep, ranks[i]) &&
            __atomic_load_n(&ep->site.signals[ranks[i]].gone, __ATOMIC_RELAXED))
            return FAIL(TL_ERR_BUSY, "rank %d has gone; disconnect it before connecting another",
                        ranks[i]);
    }
    return TL_OK;
}

static tl_status connect_all(tl_ep *ep, const int *ranks, tl_peer *const *peers, size_t count,
                             const tl_patience *patience)
{
    tl_status status = check_ranks(ep, ranks, count);
    if (status)
        return status;
    links_reap(ep, 0);
    for (size_t i = 0; i < count && !status; i++) {
        if (ranks[i] != ep->config.rank && !link_of(ep, ranks[i]) && !unmet(ep, ranks[i]))
            status = begin(ep, ranks[i], peers ? peers[i] : NULL);
    }
    if (!status && !(status = meet(ep, ranks, count, patience))) {
        links_reap(ep, 0);
        return TL_OK;
    }
    char cause[TL_MAX_MESSAGE + 1];
    snprintf(cause, sizeof cause, "%s", tl_last_error());
    for (size_t i = 0; i < count; i++) {
        if (unmet(ep, ranks[i]))
            link_retire(ep, ranks[i]);
    }
    links_reap(ep, 0);
    return FAIL(status, "%s", cause);
}

tl_status tl_ep_connect(tl_ep *ep, const int *ranks, tl_peer *const *peers, size_t count,
                        const tl_patience *patience)
{
    REQUIRE(ep && patience);
    REQUIRE(ranks || !count);
    if (agent_check_ours(ep->agent))
        return TL_ERR_CLOSED;
    for (size_t i = 0; peers && i < count; i++) {
        if (peers[i] && !agent_has_peer(ep->agent, peers[i]))
            return FAIL(TL_ERR_INVALID, "peer '%s' is another agent's", tl_peer_name(peers[i]));
    }
    if (pthread_mutex_lock(&ep->meeting))
        return FAIL(TL_ERR_BUSY, "this thread is connecting already");
    ep->is_meeting = true;
    tl_status status = connect_all(ep, ranks, peers, count, patience);
    ep->is_meeting = false;
    pthread_mutex_unlock(&ep->meeting);
    return status;
}
