#include "transfer/transfer.h"

#include "exec/copy/copy.h"
#include "exec/group/group.h"
#include "exec/store/store.h"
#include "gpu/gate.h"
#include "net/session.h"
#include "region/access.h"
#include "transfer/counters.h"

#include <stdarg.h>
#include <stdio.h>

struct returned {
    struct returned *next;
    struct byte_range range;
};

void transfer_destroy(tl_transfer *transfer)
{
    if (transfer->group)
        group_destroy(transfer->group);
    tl_layout_release(transfer->local);
    tl_layout_release(transfer->remote);
    free(transfer->message);
    free(transfer->failure);
    free(transfer);
}

static void publish(tl_transfer *transfer)
{
    tl_agent *agent = transfer->peer->agent;
    transfer->info.duration = MAX(clock_now() - transfer->info.posted_at, 1);
    if (!transfer->group)
        count_transfer(agent, transfer);
    if (transfer->member_of) {
        group_member_ended(transfer->member_of, transfer);
        return;
    }
    agent->live_transfers--;
    agent->ended_candidates += transfer->is_candidate;
    queue_entries_deliver(transfer->queue_entries);
    transfer->queue_entries = NULL;
    if (transfer->detached) {
        if (transfer->failure)
            log_write(&agent->log, LOG_WARN, "%s", transfer->failure);
        agent->unattended--;
        transfer_destroy(transfer);
    } else {
        /* The last touch: its owner may now free it without the lock. */
        atomic_store_explicit(&transfer->status, transfer->outcome, memory_order_release);
    }
    atomic_store_explicit(&agent->ended_transfers, agent->ended_transfers + 1,
                          memory_order_release);
    progress_wake_waiters(&agent->progress);
}

void transfer_settle(tl_transfer *transfer)
{
    if (transfer->outcome != TL_PENDING && !transfer->accesses_in_use)
        publish(transfer);
}

static void decide(tl_transfer *transfer, tl_status outcome)
{
    tl_agent *agent = transfer->peer->agent;
    transfer->outcome = outcome;
    timer_stop(&agent->progress.timers, &transfer->deadline);
    transfer_dequeue(transfer);
    for (struct returned *returned; (returned = transfer->returned); free(returned))
        transfer->returned = returned->next;
    tl_layout_release(transfer->map);
    transfer->map = NULL;
    if (transfer->gate)
        gate_forget(transfer->gate);
    session_forget(transfer);
    if (transfer->peer->store)
        store_forget(transfer->peer->store, transfer);
    if (transfer->group)
        group_forget(transfer->group);
    if (outcome)
        access_revoke_transfer(agent, transfer);
    transfer_settle(transfer);
}

void transfer_succeed(tl_transfer *transfer)
{
    decide(transfer, TL_OK);
}

void transfer_fail(tl_transfer *transfer, tl_status status, const char *format, ...)
{
    static const char *const subjects[] = {"the read from", "the write to", "the copy within"};
    if (transfer->outcome != TL_PENDING)
        return;
    char cause[TL_MAX_MESSAGE + 1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    bool only_notifies = transfer->message && !transfer->info.bytes;
    /* A cause with that status has said so already. */
    bool in_doubt = transfer->group ? status != TL_ERR_OUTCOME_UNKNOWN &&
                                          group_may_have_notified(transfer->group)
                                    : transfer_has_sent_notification(transfer);
    if (asprintf(&transfer->failure, "%s '%s' failed: %s%s",
                 transfer->group ? "the group of"
                 : only_notifies ? "the notification to"
                                 : subjects[transfer->kind],
                 transfer->peer->name, cause,
                 !in_doubt       ? ""
                 : only_notifies ? "; outcome unknown: it arrives once or not at all"
                                 : "; outcome unknown: the data has landed, and the notification "
                                   "arrives once or not at all") < 0)
        transfer->failure = NULL;
    bool link_failed = status != TL_ERR_CANCELLED && status != TL_ERR_DEADLINE;
    decide(transfer, in_doubt && link_failed ? TL_ERR_OUTCOME_UNKNOWN : status);
}

/* False for a refusal that has nothing to do with the lease. */
static bool refuse_lease(tl_transfer *transfer, enum refusal refusal, uint64_t key)
{
    if (refusal == REFUSAL_GONE && key != transfer->remote->table.lease.key)
        transfer_fail(transfer, TL_ERR_STALE, "the leased memory was deregistered");
    else if (refusal == REFUSAL_GONE)
        transfer_fail(transfer, TL_ERR_LEASE_ENDED,
                      "its lease has ended, and was released too long ago to say how");
    else if (refusal == REFUSAL_USED_UP)
        transfer_fail(transfer, TL_ERR_LEASE_ENDED, "its lease was used up");
    else if (refusal == REFUSAL_EXPIRED)
        transfer_fail(transfer, TL_ERR_LEASE_ENDED, "its lease has expired");
    else if (refusal == REFUSAL_REVOKED)
        transfer_fail(transfer, TL_ERR_LEASE_ENDED, "its lease was revoked");
    else if (refusal == REFUSAL_NOT_LEASED)
        transfer_fail(transfer, TL_ERR_DENIED, "its lease does not allow that");
    else if (refusal == REFUSAL_BOUNDS)
        transfer_fail(transfer, TL_ERR_RANGE, "a block is outside its lease");
    else
        return false;
    return true;
}

void transfer_refuse(tl_transfer *transfer, enum refusal refusal, uint64_t key, const char *reason)
{
    if (layout_is_leased(transfer->remote) && refuse_lease(transfer, refusal, key))
        return;
    char region[REGION_TEXT_SIZE];
    region_format(region_by_key(transfer->peer->regions, key), region);
    switch (refusal) {
    case REFUSAL_GONE:
        transfer_fail(transfer, TL_ERR_STALE,
                      "%s is no longer registered there; load its current metadata", region);
        break;
    case REFUSAL_BOUNDS:
        transfer_fail(transfer, TL_ERR_RANGE, "a block is outside %s", region);
        break;
    case REFUSAL_READ_ONLY:
        transfer_fail(transfer, TL_ERR_DENIED, "%s is read-only", region);
        break;
    case REFUSAL_NOT_LEASED:
        transfer_fail(transfer, TL_ERR_DENIED, "%s is reached only through leases", region);
        break;
    case REFUSAL_RECALLED:
        transfer_fail(transfer, TL_ERR_STALE, "its source was deregistered, or its owner closed");
        break;
    case REFUSAL_FAULT:
        transfer_fail(transfer, TL_ERR_IO, "the memory there " FAULT_CAUSE);
        break;
    case REFUSAL_GPU_FAILED:
        transfer_fail(transfer, TL_ERR_SYSTEM, "a GPU failed: %s", reason);
        break;
    default:
        transfer_fail(transfer, TL_ERR_PROTOCOL, "it was refused for a reason that does not apply");
    }
}

void transfer_issued(tl_transfer *transfer, uint64_t bytes, bool was_last)
{
    transfer->bytes_unsent -= bytes;
    transfer->bytes_at_cursors -= bytes;
    transfer->unanswered++;
    transfer_use_turn(transfer, bytes);
    if (was_last)
        transfer_dequeue(transfer);
}

struct byte_range transfer_seek(tl_transfer *transfer)
{
    struct returned *returned = transfer->returned;
    if (returned && !transfer->bytes_at_cursors) {
        transfer->local_cursor = returned->range.local;
        transfer->remote_cursor = returned->range.remote;
        transfer->bytes_at_cursors = returned->range.bytes;
        transfer->returned = returned->next;
        free(returned);
    }
    return (struct byte_range){transfer->local_cursor, transfer->remote_cursor};
}

tl_status transfer_take_back(tl_transfer *transfer, struct byte_range range)
{
    if (range.bytes) {
        struct returned *returned = malloc(sizeof *returned);
        if (!returned)
            return FAIL_NO_MEMORY("resuming it");
        *returned = (struct returned){transfer->returned, range};
        transfer->returned = returned;
    }
    transfer->bytes_unsent += range.bytes;
    transfer->unanswered--;
    return TL_OK;
}

static uint64_t split(tl_transfer *transfer, uint64_t limit, bool tiles_local, bool tiles_remote)
{
    uint64_t bytes = MIN(transfer->bytes_at_cursors, limit);
    bytes = (tiles_local ? layout_reach_in_tiles : layout_reach)(transfer->local,
                                                                 transfer->local_cursor, bytes);
    bytes = (tiles_remote ? layout_reach_in_tiles : layout_reach)(transfer->remote,
                                                                  transfer->remote_cursor, bytes);
    transfer_issued(transfer, bytes, bytes == transfer->bytes_unsent);
    return bytes;
}

uint64_t transfer_split(tl_transfer *transfer, uint64_t limit)
{
    return split(transfer, limit, false, false);
}

uint64_t transfer_split_tiled(tl_transfer *transfer, uint64_t limit)
{
    return split(transfer, limit, transfer_tiles(transfer, transfer->local),
                 transfer_tiles(transfer, transfer->remote));
}

static void data_landed(tl_transfer *transfer)
{
    if (layout_is_leased(transfer->remote) && transfer->question != QUESTION_USE) {
        transfer->question = QUESTION_USE;
        session_resubmit(transfer->session, transfer);
    } else if (transfer->notification) {
        session_queue_notification(transfer->session, transfer->notification);
    } else {
        transfer_succeed(transfer);
    }
}

static void rewind_transfer(tl_transfer *transfer)
{
    transfer->local_cursor = transfer->remote_cursor = (struct cursor){0};
    transfer->bytes_unsent = transfer->bytes_at_cursors = transfer->info.bytes;
    transfer->info.bytes_done = transfer->info.bytes_mapped = 0;
    transfer->unanswered = 0;
    transfer->starts_over = transfer->has_read_by_map = false;
}

void transfer_advance(tl_transfer *transfer, uint64_t bytes)
{
    transfer->info.bytes_done += bytes;
    if (--transfer->unanswered || transfer->queue)
        return;
    if (!transfer->starts_over) {
        data_landed(transfer);
        return;
    }
    transfer->is_staged = transfer->avoids_mapping;
    rewind_transfer(transfer);
    session_resubmit(transfer->session, transfer);
}

void transfer_start_over(tl_transfer *transfer)
{
    transfer->starts_over = true;
    transfer_dequeue(transfer);
    transfer_advance(transfer, 0);
}

void transfer_start_over_staged(tl_transfer *transfer)
{
    if (!transfer->starts_over)
        count_fallback(transfer->peer->agent, transfer->peer->name, FALLBACK_STAGING);
    transfer->avoids_mapping = true;
    transfer_start_over(transfer);
}

/* Everything that can refuse a post comes before anything that has an effect. */
tl_status transfer_prepare(tl_transfer *transfer)
{
    if (transfer->group)
        return group_prepare(transfer->group);
    tl_status status = TL_OK;
    if (transfer->kind == TRANSFER_COPY)
        status = copier_prepare(transfer->peer->agent);
    if (!status && transfer->message)
        status =
            session_make_notification(transfer->peer->session, transfer->message,
                                      transfer->message_size, transfer, &transfer->notification);
    return status;
}

void transfer_start(tl_transfer *transfer, int64_t now)
{
    tl_agent *agent = transfer->peer->agent;
    free(transfer->failure);
    transfer->failure = NULL;
    transfer->outcome = TL_PENDING;
    atomic_store_explicit(&transfer->status, TL_PENDING, memory_order_relaxed);
    transfer->info = (tl_transfer_info){.bytes = transfer->info.bytes, .posted_at = now};
    transfer->avoids_mapping = transfer->is_staged = transfer->avoids_rdma = false;
    transfer->avoids_lending = false;
    transfer->rdma_errors = transfer->retries_after_rebinding = 0;
    rewind_transfer(transfer);
    bool only_uses = layout_is_leased(transfer->remote) && !transfer->info.bytes;
    transfer->question = only_uses ? QUESTION_USE : QUESTION_NONE;
    transfer->use = ++agent->last_use;
    agent->live_transfers += !transfer->member_of;
    if (transfer->timeout >= 0)
        timer_start(&agent->progress.timers, &transfer->deadline,
                    clock_after(now, transfer->timeout));
    session_adopt(transfer->peer->session, transfer);
    if (transfer->group)
        group_start(transfer->group, now);
}

void transfer_dispatch(tl_transfer *transfer)
{
    struct session *session = transfer->session;
    if (transfer->group) {
        group_dispatch(transfer->group);
    } else if (transfer->peer->store) {
        store_submit(transfer->peer->store, transfer);
    } else if (transfer->notification && !transfer->info.bytes && !transfer->question) {
        /* An empty transfer makes a round trip, unless its notification does. */
        data_landed(transfer);
        session_nudge(session);
    } else if (transfer->kind == TRANSFER_COPY) {
        copier_submit(session->agent, transfer);
    } else {
        session_submit(session, transfer);
    }
}

void transfer_let_go(tl_transfer *transfer)
{
    struct progress *progress = &transfer->peer->agent->progress;
    progress_enter(progress, clock_now());
    transfer_dispatch(transfer);
    progress_leave(progress, clock_now());
}
