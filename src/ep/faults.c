/* Turning what the steps have reported into errors. */
#include "ep/link.h"
#include "platform/text.h"

static const char *operation_name(unsigned operation)
{
    static const char *const names[] = {
        [EP_BARRIER] = "a barrier",
        [EP_DISPATCH] = "a dispatch",
        [EP_COMBINE] = "a combine",
        [EP_BULK_COUNT] = "a count for a high-throughput dispatch",
        [EP_BULK_DISPATCH] = "a high-throughput dispatch",
        [EP_BULK_COMBINE] = "a high-throughput combine",
    };
    return operation && operation < COUNT_OF(names) ? names[operation] : "an unknown call";
}

static const char *format_name(unsigned format)
{
    static const char *const names[] = {"bf16", "FP8", "FP8 with rounded scales",
                                        "FP8 with ue8m0 scales"};
    return format < COUNT_OF(names) ? names[format] : "an unknown format";
}

static tl_status disagreement(enum ep_param param, int rank, unsigned peer, unsigned ours,
                              unsigned theirs)
{
    static const char *const names[EP_PARAMS] = {
        [EP_ROW_SIZE] = "the bytes in a row, which follow the hidden size",
        [EP_SCALES] = "the scales in a row",
        [EP_MAX_TOKENS] = "the most tokens in a call",
        [EP_BULK_TOP_K] = "top-k",
        [EP_EXPERTS] = "the experts on a rank",
    };
    if (param == EP_OPERATION)
        return FAIL(TL_ERR_INVALID,
                    "rank %d made %s while rank %u made %s, so they have masked each other", rank,
                    operation_name(ours), peer, operation_name(theirs));
    if (param == EP_FORMAT)
        return FAIL(TL_ERR_INVALID, "rank %d sends %s, and rank %u %s; they must agree", rank,
                    format_name(ours), peer, format_name(theirs));
    return FAIL(TL_ERR_INVALID, "ranks %d and %u disagree on %s: %u and %u", rank, peer,
                names[param], ours, theirs);
}

tl_status ep_take_fault(tl_ep *ep)
{
    if (!__atomic_load_n(ep->context.fault, __ATOMIC_RELAXED))
        return TL_OK;
    tl_u64 word = __atomic_exchange_n(ep->context.fault, 0, __ATOMIC_ACQUIRE);
    unsigned fault = word & 15, peer = word >> 4 & 0xfff;
    unsigned ours = word >> 16 & EP_FAULT_MOST, theirs = word >> 40;
    switch (fault) {
    case EP_NO_SUCH_EXPERT:
        return FAIL(TL_ERR_RANGE, "token %u picks expert %u%s, which is on none of ranks 0 to %u",
                    ours, theirs, theirs == EP_FAULT_MOST ? " or more" : "", peer);
    case EP_BAD_HANDLE:
        return FAIL(TL_ERR_INVALID,
                    "the handle's rows for rank %u do not fit; it is not the one for this routing",
                    peer);
    case EP_DAMAGED:
        return FAIL(TL_ERR_PROTOCOL, "rank %u sent a message that cannot be right", peer);
    case EP_ROW_MISSING:
        return FAIL(TL_ERR_INVALID,
                    "rank %u returned no row for token %u; combine with the routing and the handle "
                    "of one dispatch, in which that rank was active",
                    peer, ours);
    default:
        return disagreement(fault - 1, ep->config.rank, peer, ours, theirs);
    }
}

/* ---- Missed ranks ---- */

const char *ep_cause_of_miss(tl_u64 missed)
{
    static const char *const causes[] = {
        [1 + EP_ABSENT] = "it is not connected",
        [1 + EP_TIMED_OUT] = "it did not answer in time",
        [1 + EP_GAVE_UP] = "it has given up on this rank",
        [1 + EP_OUT_OF_STEP] = "it made another kind of call",
        [1 + EP_INTERRUPTED] = "the wait for it was interrupted",
        [1 + EP_LEFT] = "it has left",
        [1 + EP_DEAD] = "it has died, or the link to it was lost",
        [EP_STARTED_OVER] = "it dropped this call after losing a rank, and is back for the next",
    };
    return causes[missed];
}

bool ep_peer_started_over(const tl_ep *ep)
{
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        if (__atomic_load_n(&ep->context.signals[rank].missed, __ATOMIC_ACQUIRE) == EP_STARTED_OVER)
            return true;
    }
    return false;
}

/* Steps cannot tell a rank that was never unmasked from one that was never connected. */
static bool is_connected_but_masked(tl_ep *ep, int rank)
{
    return ep->requested_states[rank] == EP_ABSENT && connected_link(ep, rank);
}

tl_status ep_take_missed(tl_ep *ep)
{
    if (!__atomic_load_n(ep->context.has_missed, __ATOMIC_RELAXED) ||
        !__atomic_exchange_n(ep->context.has_missed, 0, __ATOMIC_ACQUIRE))
        return TL_OK;
    char ranks[384] = "";
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        tl_u64 *word = &ep->context.signals[rank].missed;
        tl_u64 missed = __atomic_load_n(word, __ATOMIC_RELAXED)
                            ? __atomic_exchange_n(word, 0, __ATOMIC_RELAXED)
                            : 0;
        if (missed && !(missed == 1 + EP_ABSENT && is_connected_but_masked(ep, rank)))
            text_append(ranks, sizeof ranks, "%srank %d (%s)", *ranks ? ", " : "", rank,
                        ep_cause_of_miss(missed));
    }
    if (!*ranks)
        return TL_OK;
    ep->has_reported_loss = true;
    return FAIL(TL_ERR_DISCONNECTED,
                "%s of rank %d went without the experts of %s; the group goes on, so route around "
                "or reconnect what is lost, or set `allow_missing_ranks` to accept such results",
                ep->gpu < 0 ? "this call" : "a call", ep->config.rank, ranks);
}
