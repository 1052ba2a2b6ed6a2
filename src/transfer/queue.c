/* Queues of transfers that have bytes left to send, served so that a wait follows a transfer's
 * size.
 *
 * Transfers whose sizes are within a factor of four form a class, and are served in order, which
 * ends each as early as it can. Classes take turns. In the list each class stands together, and its
 * first transfer knows its last.
 */
#include "transfer/executor.h"

#define TURN_BYTES (256 * KIB)
#define REQUEST_COST (4 * KIB) /* so that tiny transfers end a turn too */

static tl_transfer *first_of_class(tl_transfer *first, unsigned size_class)
{
    while (first && first->size_class != size_class)
        first = first->last_of_class->next;
    return first;
}

void transfer_dequeue(tl_transfer *transfer)
{
    if (!transfer->queue)
        return;
    tl_transfer *first = first_of_class(*transfer->queue, transfer->size_class);
    assert(first && transfer->prev);
    if (first->last_of_class == transfer) {
        first->last_of_class = transfer->prev;
    } else if (first == transfer) {
        first->next->last_of_class = first->last_of_class;
        first->next->turn_bytes = first->turn_bytes;
    }
    DL_DELETE(*transfer->queue, transfer);
    transfer->queue = NULL;
}

void transfer_enqueue(tl_transfer *transfer, tl_transfer **queue, uint64_t bytes)
{
    transfer_dequeue(transfer);
    transfer->queue = queue;
    transfer->size_class = (unsigned)__builtin_clzll(bytes | (REQUEST_COST - 1)) / 2;
    transfer->turn_bytes = 0;
    tl_transfer *first = first_of_class(*queue, transfer->size_class);
    if (first)
        DL_APPEND_ELEM(*queue, first->last_of_class, transfer);
    else
        DL_APPEND(*queue, transfer);
    (first ?: transfer)->last_of_class = transfer;
}

void transfer_use_turn(tl_transfer *transfer, uint64_t bytes)
{
    if (!transfer->queue || *transfer->queue != transfer ||
        (transfer->turn_bytes += bytes + REQUEST_COST) < TURN_BYTES)
        return;
    transfer->turn_bytes = 0;
    /* The backward links form a ring already, so two stores move the whole class to the end. */
    tl_transfer *last = transfer->last_of_class;
    transfer->prev->next = transfer;
    *transfer->queue = last->next;
    last->next = NULL;
}
