/* Which library an agent runs, if any, and what it says about that. */
#include "exec/rdma/driver.h"
#include "platform/text.h"

#include <stdio.h>

static void set_detail(struct rdma_executor *executor, size_t library, const char *text)
{
    executor->details[library][0] = '\0';
    text_append(executor->details[library], sizeof *executor->details, "%s", text);
}

static void describe_backend(struct rdma *rdma)
{
    const struct backend *backend = &workers_of(rdma)->backend;
    char text[TL_MAX_MESSAGE + 1] = "";
    for (const tl_nic *nic = backend->nics.at; nic < backend->nics.at + backend->nics.count; nic++)
        text_append(text, sizeof text, "%s%s%s", *text ? "," : "",
                    nic->kind == TL_NIC_TCP ? "tcp:" : "", nic->name);
    text_append(text, sizeof text, ", with version %s from %s", backend->traits->version,
                backend->path);
    set_detail(rdma->executor, rdma->library, text);
    if (*backend->left_out)
        log_write(&rdma->context->log, LOG_WARN, "going without a NIC: %s: %s",
                  rdma_names[rdma->library], backend->left_out);
}

struct opening {
    struct slow_call call;
    struct rdma *rdma;
    const struct nics *nics;
    tl_status status;
};

/* Opens the first library that works. On a thread of the agent's, the library's own threads inherit
 * a mask that blocks all signals. */
static void open_library(struct slow_call *call)
{
    struct opening *opening = CONTAINER_OF(call, struct opening, call);
    struct rdma *rdma = opening->rdma;
    const struct rdma_options *options = &rdma->context->options.rdma;
    tl_status status = TL_ERR_UNSUPPORTED;
    context_unlock(rdma->context);
    for (size_t i = 0; i < options->count; i++) {
        size_t library = options->libraries[i];
        if (!status) {
            set_detail(rdma->executor, library,
                       "an agent runs one RDMA library, and has the other");
        } else if ((status = workers_open(workers_of(rdma), rdma_names[library], opening->nics))) {
            set_detail(rdma->executor, library, tl_last_error());
        } else {
            rdma->library = library;
            describe_backend(rdma);
        }
    }
    context_lock(rdma->context);
    opening->status = status;
    progress_wake_waiters(&rdma->context->progress);
}

static bool has_opened(void *opening)
{
    return ((struct opening *)opening)->status != TL_PENDING;
}

static tl_status start_running(struct rdma *rdma)
{
    rdma->executor->running = rdma;
    workers_of(rdma)->drained = rkey_servers_drained;
    links_start(rdma);
    upgrade_start(rdma);
    return streams_start(&rdma->streams);
}

/* That neither library opens is no error here. */
static tl_status start_library(struct rdma_executor *executor, const struct nics *nics)
{
    struct context *context = executor->net->context;
    struct rdma *rdma = calloc(1, sizeof *rdma);
    if (!rdma)
        return FAIL_NO_MEMORY("RDMA");
    struct workers *workers = workers_of(rdma);
    rdma->executor = executor;
    workers->counts = counters_rdma(executor->net->dispatcher);
    rdma->context = workers->context = context;
    struct opening opening = {{.run = open_library}, rdma, nics, TL_PENDING};
    tl_status status = system_random(&rdma->first_nic, sizeof rdma->first_nic);
    struct slow_thread *threads[] = {&rdma->pinning, &rdma->unpinning, &rdma->streams.gpu_thread};
    for (size_t i = 0; i < COUNT_OF(threads) && !status; i++)
        status = slow_thread_start(threads[i], context);
    context_lock(context);
    if (!status) {
        slow_call_queue(&rdma->pinning, &opening.call);
        progress_sleep(&context->progress, has_opened, &opening, NEVER);
    }
    if (opening.status == TL_OK)
        status = start_running(rdma);
    for (size_t i = 0; i < COUNT_OF(threads) && !executor->running; i++)
        slow_thread_stop(threads[i]);
    context_unlock(context);
    if (!executor->running)
        free(rdma);
    return status;
}

void rdma_explain(const struct rdma_executor *executor, char *text, size_t capacity)
{
    const char *first = executor->details[0], *second = executor->details[1];
    if (strcmp(first, second) == 0)
        snprintf(text, capacity, "%s and %s: %s", rdma_names[0], rdma_names[1], first);
    else
        snprintf(text, capacity, "%s: %s; %s: %s", rdma_names[0], first, rdma_names[1], second);
}

tl_status rdma_start(struct rdma_executor *executor)
{
    struct context *context = executor->net->context;
    const struct options *options = &context->options;
    for (size_t i = 0; i < RDMA_LIBRARIES; i++)
        set_detail(executor, i, "left out of `transports` (TOWLINE_TRANSPORTS)");
    if (!options->rdma.count)
        return TL_OK;
    struct nics nics = {0};
    tl_status status =
        options->encrypt
            ? FAIL(TL_ERR_UNSUPPORTED, "`encrypt` (TOWLINE_ENCRYPT) is on, which rules RDMA out")
            : nics_find(SYSFS, options->rdma_devices, &nics);
    if (status == TL_ERR_UNSUPPORTED) {
        for (size_t i = 0; i < options->rdma.count; i++)
            set_detail(executor, options->rdma.libraries[i], tl_last_error());
    } else if (status || (status = start_library(executor, &nics))) {
        return status;
    }
    if (nics.left_out)
        log_write(&context->log, LOG_WARN,
                  "RDMA uses %d NICs, and not the other %zu; choose among them with `rdma_devices` "
                  "(TOWLINE_RDMA_DEVICES)",
                  TL_MAX_NICS, nics.left_out);
    executor->is_missed = !executor->running && (!status || nics.lacks_access);
    if (executor->running || !options->transports_chosen)
        return TL_OK;
    char reasons[TL_MAX_MESSAGE + 1];
    rdma_explain(executor, reasons, sizeof reasons);
    return FAIL(TL_ERR_UNSUPPORTED, "`transports` asks for RDMA, which is not available (%s)",
                reasons);
}

static bool links_are_gone(void *argument)
{
    const struct rdma *rdma = argument;
    return !rdma->busy_links;
}

static bool task_is_gone(void *rdma)
{
    return !((struct rdma *)rdma)->task.ops;
}

void rdma_stop(struct executor *base)
{
    struct rdma_executor *executor = CONTAINER_OF(base, struct rdma_executor, executor);
    struct context *context = executor->net->context;
    struct rdma *rdma = executor->running;
    if (!rdma)
        return;
    progress_sleep(&context->progress, links_are_gone, rdma, NEVER);
    task_end(&rdma->task);
    progress_sleep(&context->progress, task_is_gone, rdma, NEVER);
    timer_stop(&context->progress.timers, &rdma->timer);
    streams_stop(&rdma->streams);
    mrs_close(rdma);
    executor->running = NULL;
    executor->net->upgrade = NULL;
    context_unlock(context);
    backend_close(&workers_of(rdma)->backend);
    free(rdma);
    context_lock(context);
}

void rdma_describe(const struct rdma_executor *executor, size_t library, tl_transport_info *info)
{
    info->name = rdma_names[library];
    info->listening = executor->running && executor->running->library == library;
    snprintf(info->detail, sizeof info->detail, "%s", executor->details[library]);
}
