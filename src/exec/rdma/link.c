/* What happens to a link's transfers when the direct path, or all RDMA, cannot carry them. */
#include "exec/rdma/link.h"

#include "transfer/counters.h"

#include <stdarg.h>
#include <stdio.h>

struct rdma_link *rdma_link_find(const struct rdma_executor *executor,
                                 const struct session *session)
{
    struct rdma_link *link;
    HASH_FIND_PTR(executor->links, &session, link);
    return link;
}

void link_wake(struct rdma_link *link)
{
    if (!link->is_listed)
        DL_APPEND(link->rdma->busy_links, link);
    link->is_listed = true;
    task_wake(&link->rdma->task);
}

bool link_is_on_tcp(const struct rdma_link *link)
{
    return link->session->transport == link->rdma->upgrade.base;
}

struct task *link_pass_on(struct rdma_link *link, tl_transfer *transfer)
{
    if (!link_is_on_tcp(link) || !*link->lack || !link->rdma->context->options.rdma.is_strict)
        return transfer_pass_on(transfer);
    transfer_fail(transfer, TL_ERR_UNREACHABLE, "%s" ADD_TCP, link->lack);
    return NULL;
}

void link_give_up(struct rdma_link *link, int64_t until)
{
    link->state = LINK_UNUSABLE;
    link->errors_in_a_row = 0;
    link->usable_at = until;
    while (link->small || link->large)
        link_pass_on(link, link->small ?: link->large);
}

void warn_of_tcp(const struct session *session, const char *reason)
{
    log_write(&session->context->log, LOG_WARN, "data for '%s' goes over tcp instead of RDMA: %s",
              session->contact.name, reason);
}

void link_lacks_rdma(struct rdma_link *link, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(link->lack, sizeof link->lack, format, arguments);
    va_end(arguments);
    session_explain(link->session, link->lack);
    if (!link->has_warned && !link->rdma->context->options.rdma.is_strict)
        warn_of_tcp(link->session, link->lack);
    link->has_warned = true;
}

void link_report_region(struct rdma_link *link, const char *whose, const struct region *region,
                        const char *reason)
{
    if (link->has_reported_region || !region)
        return;
    link->has_reported_region = true;
    char name[REGION_TEXT_SIZE], text[TL_MAX_MESSAGE + 1];
    snprintf(text, sizeof text, "%s: %s %s is packed, since it cannot be pinned: %s",
             rdma_names[link->rdma->library], whose, region_format(region, name), reason);
    session_explain(link->session, text);
    count_fallback(link->session->net->dispatcher, link->session->contact.name, FALLBACK_RDMA);
}
