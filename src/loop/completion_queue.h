/* Completion queues, which report transfers and leases that have ended. An entry is allocated when
 * watching starts, so ending cannot fail. A released queue lasts until its last entry has come. */
#pragma once

#include "loop/context.h"

struct completion;

/* Called without the lock. */
tl_status completion_queue_create(struct context *context, tl_queue **queue);
bool completion_queue_is_of(const tl_queue *queue, const struct context *context);

/* Reports `tag` now if `subject` has ended, and otherwise adds an entry to the subject's list of
 * watchers. Called without the lock. */
tl_status completion_queue_watch(tl_queue *queue, struct completion **watchers,
                                 condition_fn *has_ended, void *subject, uint64_t tag);

/* Moves each watcher's entry to its queue. */
void completions_deliver(struct completion **watchers);
