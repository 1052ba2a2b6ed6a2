/* The executor for groups. A group is a transfer with no bytes of its own. Its children are its
 * parts, which are ordinary transfers, and a notifier for each of their peers: an empty transfer
 * that carries the group's notification.
 *
 * All children start with the group, and each holds it, so the group ends last. The notifiers are
 * dispatched once every part has succeeded. One failure fails the rest.
 */
#include "transfer/executor.h"

struct group {
    tl_transfer *parent;
    size_t parts, count; /* the parts come first, and then the notifiers */
    size_t succeeded;
    /* A child may fail inside a loop over other transfers, so its siblings are failed by a timer.
     */
    const tl_transfer *culprit;
    struct timer failing;
    tl_transfer *children[];
};

static struct group *group_of(const tl_transfer *parent)
{
    return *EXECUTOR_STATE(parent, struct group *);
}

/* How many children this post has. */
static size_t posted(const struct group *group)
{
    return group->parent->message ? group->count : group->parts;
}

static tl_status start_children(tl_transfer *parent, int64_t now)
{
    struct group *group = group_of(parent);
    for (size_t i = 0; i < posted(group); i++) {
        tl_transfer *child = group->children[i];
        if (i >= group->parts) {
            child->message = parent->message;
            child->message_size = parent->message_size;
        }
        tl_status status = peer_check(child->peer) ?: transfer_prepare(child, now);
        if (!status)
            continue;
        while (i-- > group->parts)
            notification_detach(&parent->peer->dispatcher->local_outbox,
                                group->children[i]->notification);
        return status;
    }
    group->succeeded = 0;
    group->culprit = NULL;
    for (size_t i = 0; i < posted(group); i++) {
        transfer_hold(parent);
        transfer_start(group->children[i], now);
    }
    return TL_OK;
}

static struct task *submit(struct executor *executor, tl_transfer *parent)
{
    const struct group *group = group_of(parent);
    transfer_hold(parent);
    for (size_t i = 0; i < group->parts; i++) {
        if (transfer_is_active(group->children[i]))
            task_nudge(transfer_dispatch(group->children[i]));
    }
    transfer_unhold(parent);
    return NULL;
}

static void cancel(struct executor *executor, tl_transfer *parent)
{
    struct group *group = group_of(parent);
    timer_stop(&parent->peer->context->progress.timers, &group->failing);
    for (size_t i = 0; i < posted(group); i++)
        transfer_fail(group->children[i], TL_ERR_CANCELLED, "its group has failed");
}

static void fail(struct timer *timer)
{
    struct group *group = CONTAINER_OF(timer, struct group, failing);
    /* A lost peer fails its notifier too, in any order, and the part is the one to name. */
    tl_status status = group->culprit->outcome;
    size_t index = 0;
    while (group->children[index]->outcome != status)
        index++;
    const char *cause = group->children[index]->failure ?: tl_status_name(status);
    if (index < group->parts)
        transfer_fail(group->parent, status, "in part %zu, %s", index, cause);
    else
        transfer_fail(group->parent, status, "%s", cause);
}

static void count_success(struct group *group)
{
    size_t succeeded = ++group->succeeded;
    if (succeeded == posted(group))
        transfer_succeed(group->parent);
    for (size_t i = group->parts; succeeded == group->parts && i < posted(group); i++) {
        if (transfer_is_active(group->children[i]))
            transfer_dispatch(group->children[i]);
    }
}

static void child_ended(tl_transfer *parent, const tl_transfer *child)
{
    struct group *group = group_of(parent);
    bool matters = transfer_is_active(parent) && !group->culprit;
    if (matters && child->outcome) {
        group->culprit = child;
        timer_start(&parent->peer->context->progress.timers, &group->failing, clock_now());
    } else if (matters) {
        count_success(group);
    }
    transfer_unhold(parent);
}

static bool may_have_notified(const tl_transfer *parent)
{
    const struct group *group = group_of(parent);
    for (size_t i = group->parts; i < posted(group); i++) {
        const tl_transfer *notifier = group->children[i];
        if (notifier->outcome == TL_OK || notifier->outcome == TL_ERR_OUTCOME_UNKNOWN ||
            transfer_has_sent_notification(notifier))
            return true;
    }
    return false;
}

static tl_transfer *const *parts(const tl_transfer *parent, size_t *count)
{
    *count = group_of(parent)->parts;
    return group_of(parent)->children;
}

static void destroy_children(tl_transfer *parent)
{
    struct group *group = group_of(parent);
    for (size_t i = 0; i < group->count; i++) {
        group->children[i]->message = NULL; /* a notifier's is the parent's */
        transfer_destroy(group->children[i]);
    }
    free(group);
}

/* ---- Making a group ---- */

static void adopt(struct group *group, tl_transfer *child)
{
    child->parent = group->parent;
    group->children[group->count++] = child;
}

static tl_status add_part(struct group *group, tl_layout *source, tl_layout *destination)
{
    tl_transfer *parent = group->parent, *part;
    tl_status status = tl_transfer_create(source, destination, &part);
    if (status)
        return FAIL(status, "in part %zu of the group, %s", group->count, tl_last_error());
    adopt(group, part);
    if (part->peer->context != parent->peer->context)
        return FAIL(TL_ERR_INVALID,
                    "part %zu of the group was made by another agent than the first", group->parts);
    if (part->info.bytes > INT64_MAX - parent->info.bytes)
        return FAIL(TL_ERR_LIMIT, "a group holds less than 2^63 bytes");
    parent->info.bytes += part->info.bytes;
    group->parts++;
    return TL_OK;
}

static tl_status add_notifier(struct group *group, tl_peer *peer)
{
    for (size_t i = group->parts; i < group->count; i++) {
        if (group->children[i]->peer == peer)
            return TL_OK;
    }
    tl_transfer *notifier;
    tl_status status = transfer_create_empty(peer, &notifier);
    if (!status)
        adopt(group, notifier);
    return status;
}

/* A group that involves no other agent notifies the agent itself. */
static tl_status add_notifiers(struct group *group)
{
    tl_status status = TL_OK;
    for (size_t i = 0; i < group->parts && !status; i++) {
        tl_peer *peer = group->children[i]->peer;
        if (peer->ops->has_inbox && !peer_is_self(peer))
            status = add_notifier(group, peer);
    }
    return status || group->count > group->parts ? status
                                                 : add_notifier(group, group->parent->peer);
}

tl_status tl_transfer_create_group(tl_layout *const *sources, tl_layout *const *destinations,
                                   size_t count, tl_transfer **result)
{
    static const struct executor_ops ops = {.submit = submit,
                                            .cancel = cancel,
                                            .start_children = start_children,
                                            .child_ended = child_ended,
                                            .may_have_notified = may_have_notified,
                                            .parts = parts,
                                            .destroy_children = destroy_children};
    static struct executor executor = {&ops};
    REQUIRE(sources && destinations && count && sources[0] && result);
    if (count > TL_MAX_PARTS)
        return FAIL(TL_ERR_LIMIT, "a group has at most %d parts, not %zu", TL_MAX_PARTS, count);
    struct group *group = malloc(sizeof *group + 2 * count * sizeof(tl_transfer *));
    tl_transfer *parent;
    tl_status status =
        group ? transfer_create_empty(layout_peer(sources[0])->dispatcher->self, &parent)
              : FAIL_NO_MEMORY("a group");
    if (status) {
        free(group);
        return status;
    }
    *group = (struct group){.parent = parent, .failing.fire = fail};
    parent->executor = &executor;
    parent->is_bound = true;
    *EXECUTOR_STATE(parent, struct group *) = group;
    for (size_t i = 0; i < count && !status; i++)
        status = add_part(group, sources[i], destinations[i]);
    if (status || (status = add_notifiers(group)))
        transfer_destroy(parent);
    else
        *result = parent;
    return status;
}
