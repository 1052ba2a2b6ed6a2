/* The handshake between two ranks.
 *
 * Each rank allocates a buffer and sends a hello with its metadata. On a hello for a new buffer, a
 * rank answers with its own hello, maps that buffer if it can, and sends CONTROL_READY. The pair is
 * connected once each is ready for the other's current buffer. So only one side needs the other's
 * address, and a dead rank's stale address only wastes a hello.
 *
 * Unless both have mapped, a rank with a GPU buffer replaces it by a pinned one, and the handshake
 * repeats.
 */
#include "ep/link.h"
#include "platform/patience.h"
#include "platform/text.h"

#include <inttypes.h>
#include <stdio.h>

#define VERSION 2
#define POLL_INTERVAL MILLISECOND
#define MAPPING_TIME (10 * SECOND) /* during which nothing can interrupt the call */

static tl_status send_hello(const tl_ep *ep, const struct ep_link *link, tl_peer *peer,
                            tl_transfer **transfer)
{
    struct ep_hello hello = {
        {CONTROL_HELLO, ep->context.rank, link->buffer_id, 0, link->replaced_buffer},
        VERSION,
        ep->context.ranks,
        (uint32_t)ep->config.experts,
        link->buffer_kind,
        ep->config.buffer_size};
    void *metadata;
    size_t size;
    tl_status status = tl_metadata_export_partial(ep->agent, &link->buffer_id, 1, &metadata, &size);
    if (status)
        return status;
    char *message = malloc(sizeof hello + size);
    if (message) {
        memcpy(message, &hello, sizeof hello);
        memcpy(message + sizeof hello, metadata, size);
        release_transfer(transfer);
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
        return FAIL(TL_ERR_INVALID, "rank %u runs another version of Towline", hello->control.rank);
    if (hello->ranks == ep->context.ranks && hello->experts == (uint32_t)ours->experts &&
        hello->buffer_size == ours->buffer_size)
        return TL_OK;
    return FAIL(TL_ERR_INVALID,
                "rank %u has room for %u ranks of %u experts in %" PRIu64
                " bytes, and rank %d for %d of %d in %" PRIu64 "; they must agree",
                hello->control.rank, hello->ranks, hello->experts, hello->buffer_size, ours->rank,
                ours->ranks, ours->experts, ours->buffer_size);
}

static void forget_peer(tl_ep *ep, struct ep_link *link, tl_peer *successor,
                        tl_region_id its_buffer)
{
    link_unmap(ep, link);
    pthread_mutex_lock(&ep->link_lock);
    tl_peer *old = link->peer;
    link->peer = successor;
    link->remote_buffer_id = its_buffer;
    link->has_sent_ready = false;
    pthread_mutex_unlock(&ep->link_lock);
    if (old)
        tl_peer_remove(old);
    tl_peer_release(old);
}

static tl_status answer_hello(tl_ep *ep, struct ep_link *link, const tl_notification *notification)
{
    struct ep_hello hello;
    if (notification->size < sizeof hello)
        return TL_OK;
    memcpy(&hello, notification->message, sizeof hello);
    if (hello.control.from_buffer == link->remote_buffer_id ||
        hello.control.from_buffer == link->hello.control.value)
        return TL_OK;
    tl_peer *peer;
    tl_status status =
        agent_add_unlisted_peer(ep->agent, (char *)notification->message + sizeof hello,
                                notification->size - sizeof hello, &peer);
    if (status)
        return status;
    forget_peer(ep, link, peer, hello.control.from_buffer);
    link->hello = hello;
    return send_hello(ep, link, peer, &link->handshake);
}

/* Called once our hello has arrived: the peer is then alive, and will see any mismatch too. */
static tl_status get_ready(tl_ep *ep, struct ep_link *link, int64_t until)
{
    tl_status status = check_agreement(ep, &link->hello);
    if (status)
        return status;
    if (link->hello.buffer_kind == link->buffer_kind && link->buffer_kind != BUFFER_PINNED)
        link_map(ep, link, MAX(MIN(until - clock_now(), MAPPING_TIME), POLL_INTERVAL));
    link->has_sent_ready = true;
    struct ep_ready ready = {control_for(ep, link, CONTROL_READY, link->remote_buffer != NULL),
                             ep->host, ep->cores};
    release_transfer(&link->handshake);
    return tl_notify(link->peer, &ready, sizeof ready, &link->handshake);
}

/* Completes the handshake if both ranks are ready, with usable buffers. Otherwise TL_PENDING. */
static tl_status conclude(tl_ep *ep, struct ep_link *link)
{
    pthread_mutex_lock(&ep->link_lock);
    bool are_ready = link->has_sent_ready && link->ready_from == link->remote_buffer_id;
    bool both_map = link->peer_has_mapped && link->remote_buffer;
    pthread_mutex_unlock(&ep->link_lock);
    if (!are_ready)
        return TL_PENDING;
    if (!both_map) {
        link_unmap(ep, link);
        if (link->buffer_kind == BUFFER_ON_GPU)
            return link_pin_buffer(ep, link) ?: send_hello(ep, link, link->peer, &link->handshake) ?: TL_PENDING;
        if (link->hello.buffer_kind == BUFFER_ON_GPU)
            return TL_PENDING;
    }
    pthread_mutex_lock(&ep->link_lock);
    link->is_connected = true;
    ep->core_sharers += link->shares_cores;
    ep->unmapped += !link->remote_buffer;
    link_apply_goodbye(ep, link);
    pthread_mutex_unlock(&ep->link_lock);
    return TL_OK;
}

static tl_status advance(tl_ep *ep, struct ep_link *link, int64_t until)
{
    /* First, because a peer that is connected may already be sending its next group's hello. */
    tl_status status = conclude(ep, link);
    if (status != TL_PENDING)
        return status;
    pthread_mutex_lock(&ep->link_lock);
    tl_notification *hello = ep->hellos[link->rank];
    ep->hellos[link->rank] = NULL;
    pthread_mutex_unlock(&ep->link_lock);
    status = hello ? answer_hello(ep, link, hello) : TL_OK;
    tl_notification_release(hello);
    if (status || !link->peer || link->has_sent_ready ||
        tl_transfer_wait(link->handshake, 0) != TL_OK)
        return status;
    status = get_ready(ep, link, until) ?: conclude(ep, link);
    return status == TL_PENDING ? TL_OK : status;
}

static tl_status begin(tl_ep *ep, int rank, tl_peer *peer)
{
    struct ep_link *link;
    tl_status status = link_open(ep, rank, ep->gpu < 0 ? BUFFER_ON_HOST : BUFFER_ON_GPU, &link);
    if (status)
        return status;
    pthread_mutex_lock(&ep->link_lock);
    /* not memset: a count step may be writing the other fields */
    struct ep_signals *signals = &ep->context.signals[rank];
    signals->in_word = signals->out_word = signals->gone = 0;
    ep->links[rank] = link;
    pthread_mutex_unlock(&ep->link_lock);
    status = peer ? send_hello(ep, link, peer, &link->first_hello) : TL_OK;
    return status == TL_ERR_STALE || status == TL_ERR_NOT_FOUND ? TL_OK : status;
}

static tl_status connect_timeout_error(tl_ep *ep, const tl_patience *patience)
{
    char missing[256] = "", cause[512] = "";
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        struct ep_link *link = pending_link(ep, rank);
        if (link)
            text_append(missing, sizeof missing, "%s%d", *missing ? ", " : "", rank);
        if (link && link->first_hello && !*cause && tl_transfer_wait(link->first_hello, 0) < 0)
            text_append(cause, sizeof cause, "; %s", tl_last_error());
    }
    return FAIL(TL_ERR_UNREACHABLE, "rank %s did not connect to rank %d within %g s%s", missing,
                ep->config.rank, clock_seconds(patience->timeout), cause);
}

static tl_status await_handshakes(tl_ep *ep, const int *ranks, size_t count,
                                  const tl_patience *patience)
{
    for (int64_t until = clock_after(clock_now(), patience->timeout);;) {
        size_t waiting = 0;
        for (size_t i = 0; i < count; i++) {
            struct ep_link *link = pending_link(ep, ranks[i]);
            tl_status status = link ? advance(ep, link, until) : TL_OK;
            if (status)
                return status;
            waiting += pending_link(ep, ranks[i]) != NULL;
        }
        if (!waiting)
            return TL_OK;
        if (clock_now() >= until)
            return connect_timeout_error(ep, patience);
        if (ep->is_closing || patience_is_interrupted(patience))
            return FAIL(TL_ERR_CANCELLED, "connecting was interrupted");
        ep_poll_notifications(ep, POLL_INTERVAL);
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
        if (connected_link(ep, ranks[i]) &&
            __atomic_load_n(&ep->context.signals[ranks[i]].gone, __ATOMIC_RELAXED))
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
        if (ranks[i] != ep->config.rank && !connected_link(ep, ranks[i]) &&
            !pending_link(ep, ranks[i]))
            status = begin(ep, ranks[i], peers ? peers[i] : NULL);
    }
    if (!status && !(status = await_handshakes(ep, ranks, count, patience))) {
        links_reap(ep, 0);
        return TL_OK;
    }
    char cause[TL_MAX_MESSAGE + 1];
    snprintf(cause, sizeof cause, "%s", tl_last_error());
    for (size_t i = 0; i < count; i++) {
        if (pending_link(ep, ranks[i]))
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
    if (pthread_mutex_lock(&ep->connect_lock))
        return FAIL(TL_ERR_BUSY, "this thread is connecting already");
    ep->is_connecting = true;
    tl_status status = connect_all(ep, ranks, peers, count, patience);
    ep->is_connecting = false;
    pthread_mutex_unlock(&ep->connect_lock);
    return status;
}
