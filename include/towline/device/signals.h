/* Signals, puts and barriers, between blocks, GPUs that map each other's memory, and the host.
 *
 * A signal is any aligned 64-bit word; it is fastest alone in 128 bytes of the waiter's memory.
 * Whatever a group did before it signals, a group that has waited for that signal sees, at system
 * scope. On AMD GPUs, memory that another GPU or the host shares must be fine-grained or uncached.
 */
#ifndef TOWLINE_DEVICE_SIGNALS_H
#define TOWLINE_DEVICE_SIGNALS_H

#include "copy.h"
#include "deadline.h"

typedef enum tl_signal_operation { TL_SIGNAL_SET, TL_SIGNAL_ADD } tl_signal_operation;

/* Unsigned, with the signal on the left. */
typedef enum tl_comparison {
    TL_CMP_EQ,
    TL_CMP_NE,
    TL_CMP_GT,
    TL_CMP_GE,
    TL_CMP_LT,
    TL_CMP_LE,
} tl_comparison;

TL_DEVICE bool tl_compare(tl_u64 left, tl_comparison comparison, tl_u64 right)
{
    switch (comparison) {
    case TL_CMP_EQ:
        return left == right;
    case TL_CMP_NE:
        return left != right;
    case TL_CMP_GT:
        return left > right;
    case TL_CMP_GE:
        return left >= right;
    case TL_CMP_LT:
        return left < right;
    default:
        return left <= right;
    }
}

/* After this, a release by any of the group's threads covers the earlier accesses of them all. */
TL_DEVICE void tl_group_gather_stores(tl_group group)
{
    if (group.scope == TL_SCOPE_MULTIWARP || group.scope == TL_SCOPE_BLOCK)
        tl_drain_stores();
    tl_group_sync(group);
}

TL_DEVICE void tl_signal(tl_group group, tl_u64 *signal, tl_signal_operation operation,
                         tl_u64 value)
{
    tl_group_gather_stores(group);
    if (!tl_group_is_leader(group))
        return;
    if (operation == TL_SIGNAL_SET)
        tl_store_release(signal, value);
    else
        tl_add_release(signal, value);
}

/* Only the leader polls, so that the whole group has one outcome and reaches the same barriers.
 * Returns TL_DEVICE_OK, TL_DEVICE_TIMED_OUT or TL_DEVICE_ABORTED, as every wait below does. */
TL_DEVICE tl_device_status tl_signal_wait(tl_group group, const tl_u64 *signal,
                                          tl_comparison comparison, tl_u64 value,
                                          tl_deadline deadline)
{
    tl_device_status status = TL_DEVICE_OK;
    if (tl_group_is_leader(group)) {
        tl_poll poll = tl_poll_until(deadline);
        /* An acquire empties caches that other warps are using, so it comes only at the end. */
        while (!tl_compare(tl_load_relaxed(signal), comparison, value) ||
               !tl_compare(tl_load_acquire(signal), comparison, value)) {
            if (!tl_poll_again(&poll)) {
                status = poll.verdict;
                break;
            }
        }
    }
    return tl_group_agree(group, status);
}

/* ---- Puts: copies that see what the group wrote before, and leave it free to reuse the source */

TL_DEVICE void tl_put(tl_group group, void *to, const void *from, tl_u64 size)
{
    tl_group_sync(group);
    tl_copy(group, to, from, size);
    tl_group_sync(group);
}

TL_DEVICE void tl_put_signal(tl_group group, void *to, const void *from, tl_u64 size,
                             tl_u64 *signal, tl_signal_operation operation, tl_u64 value)
{
    tl_group_sync(group);
    tl_copy(group, to, from, size);
    tl_signal(group, signal, operation, value);
}

/* ---- Barriers ---- */

/* Each party, which is one group, has one of these. It starts as zeros, and only counts up, so it
 * serves round after round and launch after launch. */
typedef struct tl_barrier {
    tl_u64 arrived;
    tl_u64 awaited; /* the owner's: arrivals that its earlier waits took */
    tl_u64 reserved[14];
} tl_barrier;

TL_DEVICE void tl_barrier_arrive(tl_group group, tl_barrier *theirs)
{
    tl_signal(group, &theirs->arrived, TL_SIGNAL_ADD, 1);
}

/* Takes that many arrivals. A wait that fails takes none, so it can be repeated. */
TL_DEVICE tl_device_status tl_barrier_wait(tl_group group, tl_barrier *ours, tl_u32 arrivals,
                                           tl_deadline deadline)
{
    tl_u64 awaited = tl_group_is_leader(group) ? ours->awaited + arrivals : 0;
    tl_device_status status = tl_signal_wait(group, &ours->arrived, TL_CMP_GE, awaited, deadline);
    if (status == TL_DEVICE_OK && tl_group_is_leader(group))
        ours->awaited = awaited;
    return status;
}

/* Arrives at each other party's barrier, and waits for them all at barriers[own].
 *
 * An arrival for the next round may be counted in place of one that is still on its way. That is
 * sound: whoever sent it had seen every party arrive. */
TL_DEVICE tl_device_status tl_barrier_sync(tl_group group, tl_barrier *const *barriers,
                                           tl_u32 parties, tl_u32 own, tl_deadline deadline)
{
    tl_group_gather_stores(group);
    for (tl_u32 party = group.rank; party < parties; party += group.size)
        if (party != own)
            tl_add_release(&barriers[party]->arrived, 1);
    return tl_barrier_wait(group, barriers[own], parties - 1, deadline);
}

#endif
