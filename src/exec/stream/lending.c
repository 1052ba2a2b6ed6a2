/* The one-copy path: where the source is shareable, a frame lists it instead of carrying it. In the
 * list, a loan's id stands in for the region's key, which must stay secret. */
#include "exec/stream/stream.h"
#include "platform/copy.h"

#include <sys/epoll.h>

bool lane_lend_payload(struct lane *lane, uint8_t **body_end)
{
    struct access *access = &lane->out->access;
    if (!lane->transport->lend || access->refusal)
        return false;
    struct pieces lent;
    lent.count = access->pieces.count;
    uint64_t key = 0, loan = 0;
    for (size_t i = 0; i < lent.count; i++) {
        const struct piece piece = access->pieces.at[i];
        if (piece.key != key) {
            const struct region *region = region_by_key(&lane->net->registry->regions, piece.key);
            if (!region->loan.id || !lane->transport->lend(lane->stream, &region->loan))
                return false;
            key = piece.key;
            loan = region->loan.id;
        }
        lent.at[i] = (struct piece){loan, piece.address, piece.size};
    }
    pieces_encode(body_end, &lent);
    access_close(access);
    access->vector.bytes = 0;
    return true;
}

/* One borrowing covers all the pieces of a loan that come in a row. */
static bool borrow_all(struct lane *lane, const struct pieces *lent, struct iovec *parts)
{
    for (const struct piece *first = lent->at, *last = first + lent->count, *next; first < last;) {
        uint64_t start = UINT64_MAX, end = 0;
        for (next = first; next < last && next->key == first->key; next++) {
            if (next->size > UINT64_MAX - next->address)
                return false;
            start = MIN(start, next->address);
            end = MAX(end, next->address + next->size);
        }
        const char *base = lane->transport->borrow(lane->stream, first->key, start, end - start);
        if (!base)
            return false;
        for (; first < next; first++)
            *parts++ = (struct iovec){(void *)(base + (first->address - start)), first->size};
    }
    return true;
}

static bool all_still_lent(struct lane *lane, const struct pieces *lent)
{
    for (size_t i = 0; i < lent->count; i++) {
        bool is_new = !i || lent->at[i].key != lent->at[i - 1].key;
        if (is_new && !lane->transport->is_lent(lane->stream, lent->at[i].key))
            return false;
    }
    return true;
}

static enum refusal copy_borrowed(struct lane *lane, const struct pieces *lent, tl_vector *into)
{
    struct iovec parts[MAX_PIECES];
    bool mapped = borrow_all(lane, lent, parts);
    if (!mapped) {
        lane->transport->wake(lane->stream, EPOLLIN);
        mapped = borrow_all(lane, lent, parts);
    }
    if (mapped)
        copy_vector(into, &(tl_vector){parts, lent->count, lent->bytes, false}, SIZE_MAX);
    if (!all_still_lent(lane, lent))
        return REFUSAL_RECALLED;
    return mapped ? REFUSAL_NONE : REFUSAL_UNMAPPED;
}

bool lane_copy_lent(struct lane *lane, struct reader *body)
{
    struct access *access = &lane->in->access;
    struct pieces lent;
    if (!lane->transport->borrow || !pieces_decode(body, access->vector.bytes, &lent))
        return false;
    lane->budget -= (int64_t)lent.bytes;
    if (!access->refusal) {
        access_enter(access);
        context_unlock(lane->context);
        enum refusal refusal = copy_borrowed(lane, &lent, &access->vector);
        context_lock(lane->context);
        access_leave(access);
        access->refusal = access->refusal ? access->refusal : refusal;
    }
    access_close(access);
    access->vector.bytes = 0;
    return true;
}
