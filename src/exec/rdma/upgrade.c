/* Which NIC carries each lane, and what happens when one cannot reach the peer: the session starts
 * again on the other NICs, or else on TCP, and tries the failed ones again later. */
#include "exec/rdma/link.h"
#include "transfer/counters.h"

#define FIRST_PAUSE (60 * SECOND)
#define LONGEST_PAUSE (960 * SECOND)

static struct rdma *rdma_of(struct upgrade *upgrade)
{
    return CONTAINER_OF(upgrade, struct rdma, upgrade);
}

static uint32_t working_nics(struct rdma *rdma, const struct session *session)
{
    const struct rdma_link *link = rdma_link_find(rdma->executor, session);
    uint32_t all = UINT32_MAX >> (TL_MAX_NICS - workers_count(workers_of(rdma)));
    return link ? all & ~link->failed_nics : all;
}

bool rdma_is_preferred_to(const struct options *options, const tl_transport *transport)
{
    for (size_t i = 0; i < options->rdma.rank; i++) {
        if (known_transports[options->transports[i]] == transport)
            return false;
    }
    return true;
}

static bool suits(struct upgrade *upgrade, const struct session *session)
{
    return rdma_is_preferred_to(&session->context->options, upgrade->base) &&
           working_nics(rdma_of(upgrade), session);
}

/* Lane 0 shares its NIC with the first stream. */
static void attach(struct upgrade *upgrade, struct lane *lane, const struct session *session)
{
    struct rdma *rdma = rdma_of(upgrade);
    uint32_t nics = working_nics(rdma, session) ?: 1;
    unsigned turn = rdma->first_nic % TL_MAX_NICS + MAX(lane->connection->lane, 1);
    stream_attach(&rdma->streams, lane, nth_bit(nics & rdma->home_nics ?: nics, turn));
}

/* Nothing that has bytes to move may go on over TCP. */
static void fail_payloads(struct rdma_link *link)
{
    tl_transfer *transfer, *next;
    DL_FOREACH_SAFE2 (link->session->endpoint.active, transfer, next, next_active) {
        if (transfer->info.bytes && transfer->phase == PHASE_MOVING)
            transfer_fail(transfer, TL_ERR_UNREACHABLE, "%s" ADD_TCP, link->lack);
    }
}

static void failed(struct upgrade *upgrade, struct session *session, tl_stream *stream,
                   const char *reason)
{
    static const char remedy[] = "check that the two hosts' NICs share a fabric, with the same MTU "
                                 "and GID type, or choose others with `rdma_devices`; and that "
                                 "neither process has reached `ulimit -n`";
    struct rdma *rdma = rdma_of(upgrade);
    struct rdma_link *link = rdma_link_find(rdma->executor, session);
    count_fallback(session->net->dispatcher, session->contact.name, FALLBACK_RDMA);
    link->failed_nics |= 1u << stream->worker->number;
    link->pause = link->pause ?: FIRST_PAUSE;
    link->retry_at = clock_now() + link->pause;
    link->must_reconnect |= link->rails != NULL;
    link_wake(link);
    if (!working_nics(rdma, session)) {
        link_lacks_rdma(link, "%s; %s", reason, remedy);
        if (session->context->options.rdma.is_strict)
            fail_payloads(link);
    } else if (link->pause == FIRST_PAUSE && link->failed_nics == 1u << stream->worker->number) {
        log_write(&session->context->log, LOG_WARN,
                  "going on with '%s' over the other NICs: %s; %s", session->contact.name, reason,
                  remedy);
    }
}

bool link_retries_nics(struct rdma_link *link, tl_transfer *transfer)
{
    bool has_no_other_way = link->rdma->context->options.rdma.is_strict && link_is_on_tcp(link);
    if (!link->failed_nics || link->session->state != TL_PEER_CONNECTED ||
        (transfer->info.posted_at < link->retry_at && !has_no_other_way) ||
        !session_reconnect(link->session, transfer))
        return false;
    link->failed_nics = 0;
    link->pause = MIN(2 * link->pause, LONGEST_PAUSE);
    *link->lack = '\0';
    return true;
}

void upgrade_start(struct rdma *rdma)
{
    const struct nics *nics = &workers_of(rdma)->backend.nics;
    rdma->upgrade =
        (struct upgrade){packed_transport,
                         &tcp_transport,
                         (uint8_t)(1 + rdma->library + RDMA_LIBRARIES * (size_t)nics->at->kind),
                         suits,
                         attach,
                         stream_detach,
                         stream_probe,
                         failed};
    rdma->upgrade.transport.name = rdma_names[rdma->library];
    rdma->upgrade.transport.default_streams = MAX_STREAMS;
    rdma->upgrade.transport.window_bytes = (uint32_t)nic_window(nics->at);
    rdma->executor->net->upgrade = &rdma->upgrade;
}
