#include "exec/group/group.h"

#include "net/session.h"

struct group {
    tl_transfer *whole;
    size_t parts, count; /* the parts come first, and then the notifiers */
    size_t succeeded;
    /* A member may fail inside a loop over others, so those are failed from a timer. */
    const tl_transfer *culprit;
    struct timer failing;
    tl_transfer *members[];
};

/* How many members this post has. */
static size_t posted(const struct group *group)
{
    return group->whole->message ? group->count : group->parts;
}

static struct timers *timers_of(const struct group *group)
{
    return &group->whole->peer->agent->progress.timers;
}

tl_status group_prepare(struct group *group)
{
    for (size_t i = 0; i < posted(group); i++) {
        tl_transfer *member = group->members[i];
        if (i >= group->parts) {
            member->message = group->whole->message;
            member->message_size = group->whole->message_size;
        }
        tl_status status = peer_check(member->peer) ?: transfer_prepare(member);
        if (!status)
            continue;
        while (i-- > group->parts) {
            notification_free(member->peer->agent, group->members[i]->notification);
            group->members[i]->notification = NULL;
        }
        return status;
    }
    return TL_OK;
}

void group_start(struct group *group, int64_t now)
{
    group->succeeded = 0;
    group->culprit = NULL;
    group->whole->accesses_in_use += (unsigned)posted(group);
    for (size_t i = 0; i < posted(group); i++)
        transfer_start(group->members[i], now);
}

/* Keeps the group from being published, and so from being freed or posted again, meanwhile. */
static void for_live_members(struct group *group, size_t first, size_t end,
                             void (*act)(tl_transfer *member))
{
    group->whole->accesses_in_use++;
    for (size_t i = first; i < end; i++) {
        if (group->members[i]->outcome == TL_PENDING)
            act(group->members[i]);
    }
    group->whole->accesses_in_use--;
}

void group_dispatch(struct group *group)
{
    for_live_members(group, 0, group->parts, transfer_dispatch);
    transfer_settle(group->whole);
}

static void cancel(tl_transfer *member)
{
    transfer_fail(member, TL_ERR_CANCELLED, "its group has failed");
}

void group_forget(struct group *group)
{
    timer_stop(timers_of(group), &group->failing);
    for_live_members(group, 0, posted(group), cancel);
}

static void fail(struct timer *timer)
{
    struct group *group = CONTAINER_OF(timer, struct group, failing);
    /* A lost peer fails its notifier too, in any order, and the part is the one to name. */
    size_t index = 0;
    while (group->members[index]->outcome != group->culprit->outcome)
        index++;
    const tl_transfer *culprit = group->members[index];
    const char *cause = culprit->failure ?: tl_status_name(culprit->outcome);
    if (index < group->parts)
        transfer_fail(group->whole, culprit->outcome, "in part %zu, %s", index, cause);
    else
        transfer_fail(group->whole, culprit->outcome, "%s", cause);
}

bool group_may_have_notified(const struct group *group)
{
    for (size_t i = group->parts; i < posted(group); i++) {
        const tl_transfer *notifier = group->members[i];
        if (notifier->outcome == TL_OK || notifier->outcome == TL_ERR_OUTCOME_UNKNOWN ||
            transfer_has_sent_notification(notifier))
            return true;
    }
    return false;
}

static void notify(tl_transfer *notifier)
{
    session_queue_notification(notifier->session, notifier->notification);
}

void group_member_ended(struct group *group, const tl_transfer *member)
{
    tl_transfer *whole = group->whole;
    whole->accesses_in_use--;
    if (whole->outcome != TL_PENDING || group->culprit) {
        transfer_settle(whole);
    } else if (member->outcome) {
        group->culprit = member;
        timer_start(timers_of(group), &group->failing, clock_now());
    } else if (++group->succeeded == posted(group)) {
        transfer_succeed(whole);
    } else if (group->succeeded == group->parts) {
        for_live_members(group, group->parts, group->count, notify);
        transfer_settle(whole);
    }
}

void group_destroy(struct group *group)
{
    for (size_t i = 0; i < group->count; i++) {
        group->members[i]->message = NULL; /* a notifier's is the group's */
        transfer_destroy(group->members[i]);
    }
    free(group);
}

void group_describe(const struct group *group, tl_transfer_info *info)
{
    for (size_t i = 0; i < group->parts; i++) {
        const tl_transfer_info *part = &group->members[i]->info;
        info->bytes_done += part->bytes_done;
        info->bytes_mapped += part->bytes_mapped;
        if (part->transport && info->transport && strcmp(part->transport, info->transport) != 0)
            info->transport = "mixed";
        else
            info->transport = info->transport ?: part->transport;
    }
}

int group_gpu(const struct group *group)
{
    int gpu = -1;
    for (size_t i = 0; i < group->parts && gpu < 0; i++)
        gpu = tl_transfer_gpu(group->members[i]);
    return gpu;
}

uint64_t group_segments(const struct group *group)
{
    uint64_t segments = 0;
    for (size_t i = 0; i < group->parts; i++)
        segments += tl_transfer_segments(group->members[i]);
    return segments;
}

/* ---- Making one ---- */

static void enrol(struct group *group, tl_transfer *member)
{
    member->member_of = group;
    group->members[group->count++] = member;
}

static tl_status add_part(struct group *group, tl_layout *source, tl_layout *destination)
{
    tl_transfer *whole = group->whole, *part;
    tl_status status = tl_transfer_create(source, destination, &part);
    if (status)
        return FAIL(status, "in part %zu of the group, %s", group->count, tl_last_error());
    enrol(group, part);
    if (part->peer->agent != whole->peer->agent)
        return FAIL(TL_ERR_INVALID,
                    "part %zu of the group was made by another agent than the first", group->parts);
    if (part->info.bytes > INT64_MAX - whole->info.bytes)
        return FAIL(TL_ERR_LIMIT, "a group holds less than 2^63 bytes");
    whole->info.bytes += part->info.bytes;
    group->parts++;
    return TL_OK;
}

static tl_status add_notifier(struct group *group, tl_peer *peer)
{
    for (size_t i = group->parts; i < group->count; i++) {
        if (group->members[i]->peer == peer)
            return TL_OK;
    }
    tl_transfer *notifier;
    tl_status status = transfer_create_empty(peer, &notifier);
    if (!status)
        enrol(group, notifier);
    return status;
}

static tl_status add_notifiers(struct group *group)
{
    tl_status status = TL_OK;
    for (size_t i = 0; i < group->parts && !status; i++) {
        tl_peer *peer = group->members[i]->peer;
        if (!peer->is_store && !peer_is_self(peer))
            status = add_notifier(group, peer);
    }
    return status || group->count > group->parts ? status : add_notifier(group, group->whole->peer);
}

tl_status tl_transfer_create_group(tl_layout *const *sources, tl_layout *const *destinations,
                                   size_t count, tl_transfer **result)
{
    REQUIRE(sources && destinations && count && sources[0] && result);
    if (count > TL_MAX_PARTS)
        return FAIL(TL_ERR_LIMIT, "a group has at most %d parts, not %zu", TL_MAX_PARTS, count);
    tl_transfer *whole;
    tl_status status = transfer_create_empty(sources[0]->owner->agent->self, &whole);
    if (status)
        return status;
    struct group *group = whole->group = malloc(sizeof *group + 2 * count * sizeof(tl_transfer *));
    if (group)
        *group = (struct group){.whole = whole, .failing.fire = fail};
    else
        status = FAIL_NO_MEMORY("a group");
    for (size_t i = 0; i < count && !status; i++)
        status = add_part(group, sources[i], destinations[i]);
    if (status || (status = add_notifiers(group)))
        transfer_destroy(whole);
    else
        *result = whole;
    return status;
}
