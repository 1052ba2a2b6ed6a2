/* Which library an agent runs, if any, and what it says about that. */
#include "exec/rdma/driver.h"
#include "platform/text.h"

#include <stdio.h>

static void set_detail(struct rdma_executor *executor, size_t library, const char *text)
{
    executor->details[library][0] = '\0';
    text_append(executor->details[library], sizeof *executor->details, "%s", text);
}

static void describe_backend(const struct rdma *rdma)
{
    char text[TL_MAX_MESSAGE + 1] = "";
    for (const tl_nic *nic = rdma->nics.at; nic < rdma->nics.at + rdma->nics.count; nic++)
        text_append(text, sizeof text, "%s%s%s", *text ? "," : "",
                    nic->kind == TL_NIC_TCP ? "tcp:" : "", nic->name);
    text_append(text, sizeof text, ", with version %s from %s", rdma->backend.traits.version,
                rdma->backend.path);
    set_detail(rdma->executor, rdma->library, text);
}

tl_status choice_open_backend(struct rdma *rdma)
{
    const struct rdma_options *options = &rdma->context->options.rdma;
    tl_status status = TL_ERR_UNSUPPORTED;
    for (size_t i = 0; i < options->count; i++) {
        size_t library = options->libraries[i];
        if (!status) {
            set_detail(rdma->executor, library,
                       "an agent runs one RDMA library, and has the other");
        } else if ((status = backend_open(&rdma->backend, rdma_names[library], &rdma->nics))) {
            set_detail(rdma->executor, library, tl_last_error());
        } else {
            rdma->library = library;
            describe_backend(rdma);
        }
    }
    return status;
}

static bool has_opened(void *rdma)
{
    return ((struct rdma *)rdma)->opening != TL_PENDING;
}

/* Starts the slow path, which opens a library. That neither opens is no error here. */
static tl_status start_driver(struct rdma_executor *executor, const struct nics *nics)
{
    struct context *context = executor->net->context;
    struct rdma *rdma = driver_new(executor, nics);
    if (!rdma)
        return FAIL_NO_MEMORY("RDMA");
    tl_status status =
        system_start_thread(&rdma->thread, &context->progress.cores, slow_path_run, rdma);
    context_lock(context);
    if (!status)
        progress_sleep(&context->progress, has_opened, rdma, NEVER);
    if (rdma->opening == TL_OK) {
        executor->running = rdma;
        status = driver_start(rdma);
    } else {
        if (!status)
            pthread_join(rdma->thread, NULL); /* it has let go of the lock for the last time */
        task_end(&rdma->task);
    }
    context_unlock(context);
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
    struct nics nics;
    tl_status status =
        options->encrypt
            ? FAIL(TL_ERR_UNSUPPORTED, "`encrypt` (TOWLINE_ENCRYPT) is on, which rules RDMA out")
            : nics_find(SYSFS, options->rdma_devices, &nics);
    if (status == TL_ERR_UNSUPPORTED) {
        for (size_t i = 0; i < options->rdma.count; i++)
            set_detail(executor, options->rdma.libraries[i], tl_last_error());
    } else if (status || (status = start_driver(executor, &nics))) {
        return status;
    }
    executor->is_missed = !executor->running && !status;
    if (executor->running || !options->transports_chosen)
        return TL_OK;
    char reasons[TL_MAX_MESSAGE + 1];
    rdma_explain(executor, reasons, sizeof reasons);
    return FAIL(TL_ERR_UNSUPPORTED, "`transports` asks for RDMA, which is not available (%s)",
                reasons);
}

void rdma_stop(struct executor *base)
{
    struct rdma_executor *executor = CONTAINER_OF(base, struct rdma_executor, executor);
    struct context *context = executor->net->context;
    struct rdma *rdma = executor->running;
    if (!rdma)
        return;
    rdma->is_stopping = true;
    driver_wake(rdma);
    context_unlock(context);
    pthread_join(rdma->thread, NULL);
    context_lock(context);
    executor->running = NULL;
    task_end(&rdma->task);
}

void rdma_describe(const struct rdma_executor *executor, size_t library, tl_transport_info *info)
{
    info->name = rdma_names[library];
    info->listening = executor->running && executor->running->library == library;
    snprintf(info->detail, sizeof info->detail, "%s", executor->details[library]);
}
