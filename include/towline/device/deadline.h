/* Statuses, and the deadline that bounds every wait on another block, GPU or process. */
#ifndef TOWLINE_DEVICE_DEADLINE_H
#define TOWLINE_DEVICE_DEADLINE_H

#include "group.h"

typedef enum tl_device_status {
    TL_DEVICE_OK = 0,
    TL_DEVICE_PENDING = 1,
    TL_DEVICE_TIMED_OUT = -1,
    TL_DEVICE_ABORTED = -2,
    TL_DEVICE_OUT_OF_RANGE = -3, /* the view has no such element, or the element no such bytes */
    TL_DEVICE_HOLE = -4,
    TL_DEVICE_MISALIGNED = -5,
    TL_DEVICE_FAILED = -6, /* the host could not carry it out */
} tl_device_status;

typedef struct tl_deadline {
    tl_u64 at;           /* by tl_nanoseconds() */
    const tl_u64 *abort; /* null, or a word that ends waits once it is not 0 */
} tl_deadline;

/* The clock runs on while another process has the GPU, so allow for its time slices. The host can
 * set an abort word that is in pinned memory. */
TL_DEVICE tl_deadline tl_deadline_after(tl_u64 nanoseconds, const tl_u64 *abort)
{
    tl_u64 now = tl_nanoseconds();
    tl_deadline deadline = {now + tl_min(nanoseconds, ~now), abort};
    return deadline;
}

/* The leader's status. */
TL_DEVICE tl_device_status tl_group_agree(tl_group group, tl_device_status status)
{
    return (tl_device_status)(int)tl_group_broadcast(group, (tl_u64)status);
}

/* ---- One thread's wait on any condition:
 *
 *     tl_poll poll = tl_poll_until(deadline);
 *     while (!condition)
 *         if (!tl_poll_again(&poll))
 *             return poll.verdict;
 */

/* Each look at an abort word may cross the PCIe bus. */
#define TL_ABORT_INTERVAL 10000

typedef struct tl_poll {
    tl_deadline deadline;
    tl_u64 next_look;
    tl_device_status verdict;
} tl_poll;

TL_DEVICE tl_poll tl_poll_until(tl_deadline deadline)
{
    tl_poll poll = {deadline, 0, TL_DEVICE_PENDING};
    return poll;
}

/* Gives up one poll after the deadline or abort, so that a thread that was preempted past its
 * deadline still sees what arrived meanwhile. */
TL_DEVICE bool tl_poll_again(tl_poll *poll)
{
    if (poll->verdict != TL_DEVICE_PENDING)
        return false;
    tl_pause();
    tl_u64 now = tl_nanoseconds();
    if (now >= poll->deadline.at) {
        poll->verdict = TL_DEVICE_TIMED_OUT;
    } else if (poll->deadline.abort && now >= poll->next_look) {
        if (poll->next_look && tl_load_relaxed(poll->deadline.abort))
            poll->verdict = TL_DEVICE_ABORTED;
        poll->next_look = now + TL_ABORT_INTERVAL;
    }
    return true;
}

#endif
