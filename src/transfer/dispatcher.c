#include "transfer/dispatcher.h"

#include "transfer/counters.h"
#include "transfer/executor.h"

tl_status dispatcher_init(struct dispatcher *dispatcher, struct registry *registry)
{
    dispatcher->context = registry->context;
    dispatcher->registry = registry;
    dispatcher->local.outbox = &dispatcher->local_outbox;
    dispatcher->inbox = (struct inbox){.context = registry->context, .fd = -1};
    outbox_init_local(dispatcher);
    return counters_create(&dispatcher->counters);
}

void dispatcher_close(struct dispatcher *dispatcher)
{
    while (dispatcher->local.active)
        transfer_fail(dispatcher->local.active, TL_ERR_CLOSED, "the agent was closed");
    inbox_close(&dispatcher->inbox);
    for (struct executor *executor = dispatcher->executors; executor; executor = executor->next) {
        if (executor->ops->close)
            executor->ops->close(executor);
    }
    outbox_report_lost(&dispatcher->local_outbox, outbox_clear(&dispatcher->local_outbox),
                       "the agent was closed");
}

void dispatcher_destroy(struct dispatcher *dispatcher)
{
    counters_destroy(dispatcher->counters);
    inbox_destroy(&dispatcher->inbox);
}
