/* What happens to a link's transfers when RDMA cannot carry them. */
#include "exec/rdma/link.h"

#include "transfer/counters.h"

#include <stdarg.h>
#include <stdio.h>

#define RETRY_AFTER (60 * SECOND)

void warn_of_tcp(const struct session *session, const char *reason)
{
    log_write(&session->context->log, LOG_WARN, "data for '%s' goes over %s instead of RDMA: %s",
              session->contact.name, session->transport->name, reason);
}

void link_wake(struct rdma_link *link)
{
    if (!link->is_listed)
        DL_APPEND(link->rdma->busy_links, link);
    link->is_listed = link->is_due = true;
    driver_wake(link->rdma);
}

static void divert(struct rdma_link *link, tl_transfer *transfer, const char *reason)
{
    if (link->is_strict && !rdma_state_of(transfer)->map) {
        transfer_fail(transfer, TL_ERR_UNREACHABLE,
                      "%s; add tcp to `transports` (TOWLINE_TRANSPORTS) to fall back on it",
                      reason);
        return;
    }
    /* An empty request stands for the bytes that are still queued. */
    transfer_issued(transfer, 0, true);
    transfer_fall_back(transfer);
}

static void report(struct rdma_link *link, bool has_failed, const char *reason)
{
    struct session *session = link->session;
    session_explain(session, reason);
    if (link->is_strict)
        return;
    warn_of_tcp(session, reason);
    if (has_failed)
        count_fallback(session->net->dispatcher, session->contact.name, FALLBACK_RDMA);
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
