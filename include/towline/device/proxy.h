/* A kernel's side of the command ring that view_layout.h lays out. One thread calls each of these.
 */
#ifndef TOWLINE_DEVICE_PROXY_H
#define TOWLINE_DEVICE_PROXY_H

#include "deadline.h"
#include "view_layout.h"

/* Claims that are about to be withdrawn only make this stricter. So of any n claims that stand, one
 * saw the slot of ticket n - 1 free, and the tickets' own ordering passes that on to its taker. */
TL_DEVICE bool tl_proxy_claim(tl_device_view *view)
{
    tl_u64 limit = tl_load_acquire(&view->ring->consumed) + TL_PROXY_SLOTS;
    if (tl_load_relaxed(&view->claims) >= limit)
        return false;
    if (tl_fetch_add_on_gpu(&view->claims, 1) < limit)
        return true;
    tl_fetch_add_on_gpu(&view->claims, ~0ull);
    return false;
}

/* The command's sequence number, which is its ticket + 1, or 0 if the ring is full. Nothing waits
 * between taking a ticket and filling its slot. */
TL_DEVICE tl_u64 tl_proxy_try_post(tl_device_view *view, const tl_proxy_command *command)
{
    if (!tl_proxy_claim(view))
        return 0;
    tl_u64 ticket = tl_fetch_add_on_gpu(&view->tickets, 1);
    tl_proxy_command *slot = &view->ring->commands[ticket % TL_PROXY_SLOTS];
    slot->operation = command->operation;
    slot->element = command->element;
    slot->offset = command->offset;
    slot->source = command->source;
    slot->amount = command->amount;
    tl_store_release(&slot->sequence, ticket + 1);
    return ticket + 1;
}

/* The command's sequence number, or a negative tl_device_status and no effect.
 *
 * The slot is filled inside the loop: where a warp runs in step, a thread that leaves the loop
 * waits for its neighbours, and they may be waiting for its command to be consumed. */
TL_DEVICE long long tl_proxy_post(tl_device_view *view, const tl_proxy_command *command,
                                  tl_deadline deadline)
{
    tl_poll poll = tl_poll_until(deadline);
    tl_u64 sequence;
    while (!(sequence = tl_proxy_try_post(view, command)))
        if (!tl_poll_again(&poll))
            return poll.verdict;
    return (long long)sequence;
}

TL_DEVICE tl_device_status tl_proxy_outcome(const tl_proxy_progress *progress, tl_u64 sequence)
{
    if (tl_load_relaxed(&progress->ended) < sequence ||
        tl_load_acquire(&progress->ended) < sequence)
        return TL_DEVICE_PENDING;
    tl_u64 failed = tl_load_relaxed(&progress->failed);
    return failed && failed <= sequence ? TL_DEVICE_FAILED : TL_DEVICE_OK;
}

#endif
