/* The one-copy path. The source's owner lends a read-only mapping, the destination's process copies
 * from it, and then looks whether the loan still stands. Recalling is one store, so it never waits
 * for the borrower, even a frozen one.
 */
#include "platform/memfd.h"
#include "platform/pages.h"
#include "transport/shm/stream.h"

#include <stdlib.h>
#include <sys/mman.h>

bool shm_lend(tl_stream *stream, const tl_loan *loan)
{
    size_t slot = loan->id % LOAN_SLOTS;
    if (!stream->area || atomic_load_explicit(&stream->theirs->cannot_borrow, memory_order_relaxed))
        return false;
    if (!stream->lent && !(stream->lent = calloc(LOAN_SLOTS, sizeof *stream->lent)))
        return false;
    if (stream->lent[slot])
        return stream->lent[slot] == loan->id;
    struct shm_message message = {SHM_LOAN, loan->id, loan->file_offset, loan->address, loan->size};
    if (!shm_post(stream, message, loan->fd))
        return false;
    stream->lent[slot] = loan->id;
    atomic_store(&stream->mine->lent[slot], loan->id);
    return true;
}

/* An exchange, not a store: its acquire keeps the owner's later writes to the memory behind it. */
static void withdraw(tl_stream *stream, size_t slot)
{
    stream->lent[slot] = 0;
    atomic_exchange(&stream->mine->lent[slot], 0);
}

void shm_recall(tl_stream *stream, uint64_t id)
{
    size_t slot = id % LOAN_SLOTS;
    if (!stream->lent || stream->lent[slot] != id)
        return;
    withdraw(stream, slot);
    /* Only lets the borrower unmap sooner, so it does no harm if the socket is full. */
    shm_post(stream, (struct shm_message){.kind = SHM_RECALL, .id = id}, -1);
}

static void unmap(struct borrowed *borrowed)
{
    if (borrowed->mapping)
        munmap(borrowed->mapping, borrowed->mapping_size);
    *borrowed = (struct borrowed){0};
}

void shm_loan_arrived(tl_stream *stream, const struct shm_message *message, int fd)
{
    if (!stream->borrowed)
        stream->borrowed = calloc(LOAN_SLOTS, sizeof *stream->borrowed);
    uint64_t lead = message->file_offset % page_size();
    char *mapping = NULL;
    if (stream->borrowed && message->size <= INT64_MAX)
        mapping = memfd_map_untrusted(fd, message->file_offset - lead, lead + message->size, false);
    if (!mapping) {
        atomic_store(&stream->mine->cannot_borrow, true);
        return;
    }
    struct borrowed *borrowed = &stream->borrowed[message->id % LOAN_SLOTS];
    unmap(borrowed);
    *borrowed = (struct borrowed){.id = message->id,
                                  .address = message->address,
                                  .size = message->size,
                                  .start = mapping + lead,
                                  .mapping = mapping,
                                  .mapping_size = lead + message->size};
}

void shm_loan_recalled(tl_stream *stream, uint64_t id)
{
    if (stream->borrowed && stream->borrowed[id % LOAN_SLOTS].id == id)
        unmap(&stream->borrowed[id % LOAN_SLOTS]);
}

const void *shm_borrow(tl_stream *stream, uint64_t id, uint64_t address, uint64_t size)
{
    if (!stream->borrowed)
        return NULL;
    const struct borrowed *borrowed = &stream->borrowed[id % LOAN_SLOTS];
    uint64_t offset = address - borrowed->address;
    if (borrowed->id != id || offset >= borrowed->size || size > borrowed->size - offset)
        return NULL;
    return borrowed->start + offset;
}

bool shm_is_lent(tl_stream *stream, uint64_t id)
{
    /* A read-modify-write, because its release keeps the copy's loads ahead of it. */
    return atomic_fetch_add(&stream->theirs->lent[id % LOAN_SLOTS], 0) == id;
}

void shm_end_loans(tl_stream *stream)
{
    for (size_t slot = 0; slot < LOAN_SLOTS; slot++) {
        if (stream->lent && stream->lent[slot])
            withdraw(stream, slot);
        if (stream->borrowed)
            unmap(&stream->borrowed[slot]);
    }
    free(stream->lent);
    free(stream->borrowed);
}
