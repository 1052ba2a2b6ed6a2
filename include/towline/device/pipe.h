/* A stream of bytes from one group to another, through a ring in the receiver's memory. Neither
 * side needs the other's buffers to be mapped, and the receiver empties one part of the ring while
 * the sender fills the next.
 *
 * Sends and receives need not match in size. Each side only writes the other's memory, and polls
 * its own. One group at a time uses each end; for more bandwidth, give each pair of groups a pipe.
 */
#ifndef TOWLINE_DEVICE_PIPE_H
#define TOWLINE_DEVICE_PIPE_H

#include "signals.h"

/* The ring is filled and emptied in this many steps. With 2 or more, one side can always move. */
#define TL_PIPE_STEPS 4

/* Starts as zeros, and lasts from launch to launch. Positions count bytes since then. */
typedef struct tl_pipe_end {
    tl_u64 position;
    tl_u64 reserved[15];
    tl_u64 peer_position;
    tl_u64 also_reserved[15];
} tl_pipe_end;

/* Each side has one of these, with the addresses at which it sees the same memory. */
typedef struct tl_pipe {
    tl_pipe_end *sender;   /* in the sender's memory */
    tl_pipe_end *receiver; /* in the receiver's, like the ring */
    void *ring;
    tl_u64 capacity; /* the ring's bytes; not 0 */
} tl_pipe;

TL_DEVICE tl_device_status tl_pipe_move(tl_group group, tl_pipe pipe, bool sends, char *bytes,
                                        tl_u64 size, tl_deadline deadline)
{
    tl_pipe_end *ours = sends ? pipe.sender : pipe.receiver;
    tl_pipe_end *theirs = sends ? pipe.receiver : pipe.sender;
    tl_u64 longest = (pipe.capacity + TL_PIPE_STEPS - 1) / TL_PIPE_STEPS;
    tl_u64 allowed_lead = sends ? pipe.capacity : 0;
    tl_device_status status = TL_DEVICE_OK;

    tl_group_sync(group);
    tl_u64 position = ours->position, offset = position % pipe.capacity;
    while (size) {
        tl_u64 step = tl_min(tl_min(size, longest), pipe.capacity - offset), end = position + step;
        status = tl_signal_wait(group, &ours->peer_position, TL_CMP_GE,
                                end - tl_min(end, allowed_lead), deadline);
        if (status != TL_DEVICE_OK)
            break;
        char *staged = (char *)pipe.ring + offset;
        tl_copy(group, sends ? staged : bytes, sends ? bytes : staged, step);
        if (tl_group_is_leader(group))
            ours->position = end;
        tl_signal(group, &theirs->peer_position, TL_SIGNAL_SET, end);
        position = end;
        offset = offset + step == pipe.capacity ? 0 : offset + step;
        bytes += step;
        size -= step;
    }
    return status;
}

/* These two return TL_DEVICE_OK, TL_DEVICE_TIMED_OUT or TL_DEVICE_ABORTED. After a failure the pipe
 * is intact, and the end's position says how far it got. */

/* Returns once the last byte is in the ring. */
TL_DEVICE tl_device_status tl_pipe_send(tl_group group, tl_pipe pipe, const void *from, tl_u64 size,
                                        tl_deadline deadline)
{
    return tl_pipe_move(group, pipe, true, (char *)from, size, deadline);
}

/* Returns once the whole group can read the last byte. */
TL_DEVICE tl_device_status tl_pipe_receive(tl_group group, tl_pipe pipe, void *to, tl_u64 size,
                                           tl_deadline deadline)
{
    return tl_pipe_move(group, pipe, false, (char *)to, size, deadline);
}

#endif
