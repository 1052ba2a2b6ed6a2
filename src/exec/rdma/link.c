/* Which transfers take a link, and what happens to them when it cannot be used. */
#include "exec/rdma/link.h"

#include "platform/text.h"
#include "transfer/counters.h"

#include <stdarg.h>
#include <stdio.h>

#define SMALL_BYTES (64 * KIB)
#define RETRY_AFTER (60 * SECOND)

static void explain(struct session *session, const char *text)
{
    if (!strstr(session->explanation, text))
        text_append(session->explanation, sizeof session->explanation, "%s%s",
                    *session->explanation ? "; " : "", text);
}

static void warn_of_tcp(const struct session *session, const char *reason)
{
    log_write(&session->agent->log, LOG_WARN, "data for '%s' goes over %s instead of RDMA: %s",
              session->contact.name, session->transport->name, reason);
}

static void open_link(struct session *session, bool is_strict)
{
    struct rdma_link *link = session->rdma = calloc(1, sizeof *link);
    if (!link) {
        session_fail(session, TL_ERR_NO_MEMORY, "out of memory for an RDMA link");
        return;
    }
    *link = (struct rdma_link){session->agent->rdma.running, session, is_strict};
    tl_transfer *transfer, *next;
    DL_FOREACH_SAFE (session->small, transfer, next)
        rdma_link_take(link, transfer);
    DL_FOREACH_SAFE (session->large, transfer, next)
        rdma_link_take(link, transfer);
}

void rdma_session_connected(struct session *session)
{
    tl_agent *agent = session->agent;
    bool is_tcp = !(session->transport->flags & TL_TRANSPORT_IN_MEMORY);
    if (session->rdma) {
        rkeys_renew(session->rdma);
    } else if (agent->rdma.running && options_prefer_rdma(&agent->options, session->transport)) {
        open_link(session, is_tcp && agent->options.rdma.is_strict);
    } else if (is_tcp) {
        char reason[TL_MAX_MESSAGE + 1] = "RDMA: `transports` prefers another";
        if (!agent->rdma.running)
            rdma_explain(agent, reason, sizeof reason);
        explain(session, reason);
        if (agent->rdma.is_missed)
            warn_of_tcp(session, reason);
        agent->rdma.is_missed = false;
    }
}

void rdma_link_close(struct rdma_link *link)
{
    link->session->rdma = NULL;
    link->session = NULL;
    link_wake(link);
}

const char *rdma_link_name(const struct rdma_link *link)
{
    return link && link->address && link->state != LINK_UNUSABLE ? rdma_names[link->rdma->library]
                                                                 : NULL;
}

void link_wake(struct rdma_link *link)
{
    if (!link->is_listed)
        DL_APPEND(link->rdma->busy_links, link);
    link->is_listed = link->is_due = true;
    driver_wake(link->rdma);
}

void link_ask(struct rdma_link *link)
{
    if (rdma_link_has_ask(link))
        session_wake_lanes(link->session);
}

/* A NIC's key opens a whole region, so only the owner's lanes can stop a write at a lease's end. A
 * read is vouched for afterwards; one that is small is not worth asking for a map. */
static bool lease_allows(const tl_transfer *transfer)
{
    return transfer->kind == TRANSFER_READ && !transfer->remote->table.has_lease_only &&
           transfer->info.bytes > SMALL_BYTES;
}

static bool suits(struct rdma_link *link, const tl_transfer *transfer)
{
    if (transfer->is_add || !transfer->info.bytes ||
        (layout_is_leased(transfer->remote) && !lease_allows(transfer)))
        return false;
    if (link->state == LINK_UNUSABLE &&
        (link->is_strict || transfer->info.posted_at >= link->usable_at))
        link->state = LINK_IDLE;
    return link->is_strict || (link->state != LINK_UNUSABLE &&
                               (transfer->map || !link_prefers_packing(link, transfer)));
}

void link_locate(struct rdma_link *link, tl_transfer *transfer)
{
    transfer->question = QUESTION_LOCATE;
    transfer->unsent_at_locate = transfer->bytes_unsent;
    session_resubmit(link->session, transfer);
}

bool rdma_link_take(struct rdma_link *link, tl_transfer *transfer)
{
    if (transfer->question)
        return false;
    transfer->avoids_rdma = transfer->avoids_rdma || !suits(link, transfer);
    if (transfer->avoids_rdma)
        return false;
    if (layout_is_leased(transfer->remote) && !transfer->map) {
        link_locate(link, transfer);
        return true;
    }
    transfer_enqueue(transfer, transfer->info.bytes <= SMALL_BYTES ? &link->small : &link->large);
    if (link->state == LINK_READY)
        link_wake(link);
    else
        link_ask(link);
    return true;
}

static void divert(struct rdma_link *link, tl_transfer *transfer, const char *reason)
{
    if (link->is_strict && !transfer->map) {
        transfer_fail(transfer, TL_ERR_UNREACHABLE,
                      "%s; add tcp to `transports` (TOWLINE_TRANSPORTS) to fall back on it",
                      reason);
        return;
    }
    transfer->avoids_rdma = true;
    transfer_issued(transfer, 0, true);
    transfer_start_over(transfer);
    session_dial_streams(link->session);
}

static void report(struct rdma_link *link, bool has_failed, const char *reason)
{
    struct session *session = link->session;
    explain(session, reason);
    if (link->is_strict)
        return;
    warn_of_tcp(session, reason);
    if (has_failed)
        count_fallback(session->agent, session->contact.name, FALLBACK_RDMA);
}

static void format_reason(const struct rdma_link *link, char reason[TL_MAX_MESSAGE + 1],
                          const char *format, va_list arguments)
{
    int length = snprintf(reason, TL_MAX_MESSAGE + 1, "%s: ", rdma_names[link->rdma->library]);
    vsnprintf(reason + length, TL_MAX_MESSAGE + 1 - (size_t)length, format, arguments);
}

void link_fall_back(struct rdma_link *link, tl_transfer *transfer, const char *format, ...)
{
    char reason[TL_MAX_MESSAGE + 1];
    va_list arguments;
    va_start(arguments, format);
    format_reason(link, reason, format, arguments);
    va_end(arguments);
    if (!link->has_reported_region)
        report(link, true, reason);
    link->has_reported_region = true;
    divert(link, transfer, reason);
}

void link_give_up(struct rdma_link *link, bool has_failed, const char *format, ...)
{
    char reason[TL_MAX_MESSAGE + 1];
    va_list arguments;
    va_start(arguments, format);
    format_reason(link, reason, format, arguments);
    va_end(arguments);
    link->state = LINK_UNUSABLE;
    link->errors_in_a_row = 0;
    link->usable_at = has_failed ? clock_now() + RETRY_AFTER : NEVER;
    report(link, has_failed, reason);
    while (link->small || link->large)
        divert(link, link->small ?: link->large, reason);
}
