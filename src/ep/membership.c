/* Masking, unmasking and disconnecting. Each is a step, so on a GPU it keeps its stream's order. */
#include "ep/link.h"

tl_status ep_check_rank(const tl_ep *ep, int rank)
{
    if (rank < 0 || rank >= ep->config.ranks)
        return FAIL(TL_ERR_RANGE, "there is no rank %d: the group has room for ranks 0 to %d", rank,
                    ep->config.ranks - 1);
    return TL_OK;
}

tl_status ep_check_nothing_pending(const tl_ep *ep)
{
    if (ep->pending.params[EP_OPERATION])
        return FAIL(TL_ERR_BUSY, "the last call has only been sent; call its hook, or receive it, "
                                 "first");
    return TL_OK;
}

static struct ep_route own_route(const tl_ep *ep)
{
    char *slot = ep->own_slot;
    tl_u64 *word = &ep->context.signals[ep->config.rank].in_word;
    return (struct ep_route){{slot, slot}, {slot, slot}, word, word};
}

tl_status ep_set_state(tl_ep *ep, int rank, enum ep_state state, void *stream)
{
    struct ep_call call = {
        .context = ep->context, .ranks = 1, .peer = (tl_u32)rank, .state = state};
    if (state == EP_ACTIVE)
        call.route =
            rank == ep->config.rank ? own_route(ep) : link_route(ep, connected_link(ep, rank));
    tl_status status = ep->backend->run(ep, EP_STEP_set_state, &call, stream);
    if (status)
        return status;
    ep->requested_states[rank] = (uint8_t)state;
    int span = ep->config.ranks;
    while (span && ep->requested_states[span - 1] != EP_ACTIVE)
        span--;
    ep->span = span;
    return TL_OK;
}

static tl_status not_connected(int rank)
{
    return FAIL(TL_ERR_NOT_FOUND, "rank %d is not connected", rank);
}

static tl_status set_masked(tl_ep *ep, int rank, bool is_masked, void *stream)
{
    if (rank == ep->config.rank)
        return is_masked ? FAIL(TL_ERR_INVALID, "rank %d cannot mask itself", rank) : TL_OK;
    if (is_masked)
        return ep_set_state(
            ep, rank, ep->requested_states[rank] == EP_ABSENT ? EP_ABSENT : EP_MASKED, stream);
    if (!connected_link(ep, rank))
        return not_connected(rank);
    ep_check_links(ep);
    return ep_set_state(ep, rank, EP_ACTIVE, stream);
}

tl_status tl_ep_set_masked(tl_ep *ep, int rank, int is_masked, void *stream)
{
    REQUIRE(ep);
    tl_status status = ep_check_rank(ep, rank) ?: ep_enter(ep);
    return status
               ?: ep_leave(ep,
                           ep_check_nothing_pending(ep) ?: set_masked(ep, rank, is_masked, stream));
}

static tl_status disconnect(tl_ep *ep, int rank, void *stream)
{
    if (rank == ep->config.rank)
        return FAIL(TL_ERR_INVALID, "rank %d cannot disconnect itself", rank);
    if (!connected_link(ep, rank))
        return not_connected(rank);
    tl_status status = ep->backend->await_stream(ep, stream);
    ep_log_losses(ep);
    /* A rank that the steps have dropped has no part in a pending call, so need not wait for it. */
    if (!status && __atomic_load_n(&ep->context.signals[rank].state, __ATOMIC_ACQUIRE) == EP_ACTIVE)
        status = ep_check_nothing_pending(ep);
    if (status || (status = ep_set_state(ep, rank, EP_ABSENT, stream)) ||
        (status = ep->backend->await_stream(ep, stream)))
        return status;
    link_retire(ep, rank);
    /* Briefly: if that rank is frozen, the others must not time out on this one. */
    links_reap(ep, MIN(ep->config.timeout / 8, SECOND));
    return TL_OK;
}

tl_status tl_ep_disconnect(tl_ep *ep, int rank, void *stream)
{
    REQUIRE(ep);
    tl_status status = ep_check_rank(ep, rank) ?: ep_enter(ep);
    return status ?: ep_leave(ep, disconnect(ep, rank, stream));
}

tl_status tl_ep_write_mask(tl_ep *ep, int32_t *mask, void *stream)
{
    REQUIRE(ep && mask);
    tl_status status = ep_check_array(ep, "mask", mask, 1, 4) ?: ep_enter(ep);
    if (status)
        return status;
    if (ep->gpu < 0)
        ep_check_links(ep);
    struct ep_call call = {.context = ep->context, .ranks = 1};
    call.counts = mask;
    return ep_leave(ep, ep->backend->run(ep, EP_STEP_write_mask, &call, stream));
}

/* Whether the peer has started a new epoch that no call has noticed yet. CPU only. */
static bool has_given_up(const struct ep_pair *pair)
{
    return ep_epoch_start(__atomic_load_n(pair->route.in_word, __ATOMIC_RELAXED)) > pair->sequence;
}

static tl_ep_rank_info describe(tl_ep *ep, int rank)
{
    if (rank == ep->config.rank)
        return (tl_ep_rank_info){TL_EP_ACTIVE, "self"};
    const struct ep_link *link = connected_link(ep, rank);
    if (!link)
        return (tl_ep_rank_info){TL_EP_ABSENT};
    ep_check_links(ep);
    const struct ep_signals *signals = &ep->context.signals[rank];
    tl_u64 state = __atomic_load_n(&signals->gone, __ATOMIC_RELAXED)
                       ?: __atomic_load_n(&signals->state, __ATOMIC_RELAXED);
    if (state == EP_ACTIVE && ep->gpu < 0 && has_given_up(&ep->context.pairs[rank]))
        state = EP_GAVE_UP;
    tl_peer_info peer = {0};
    tl_peer_describe(link->peer, &peer, sizeof peer);
    return (tl_ep_rank_info){state == EP_ABSENT ? TL_EP_MASKED : (tl_ep_state)state,
                             link->remote_buffer ? "mapped" : peer.transport};
}

tl_status tl_ep_describe_rank(tl_ep *ep, int rank, tl_ep_rank_info *result, size_t result_size)
{
    REQUIRE(ep && result);
    tl_status status = ep_check_rank(ep, rank) ?: ep_enter(ep);
    if (status)
        return status;
    tl_ep_rank_info info = describe(ep, rank);
    copy_out(result, result_size, &info, sizeof info);
    return ep_leave(ep, TL_OK);
}

int tl_ep_span(const tl_ep *ep)
{
    return ep ? ep->span : 0;
}
