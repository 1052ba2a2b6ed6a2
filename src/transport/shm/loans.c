/* The one-copy path. The source's owner lends a read-only mapping, the destination's process copies
 * from it, and then looks whether the loan still stands. Recalling is one store, so it never waits
 * for the borrower, even a frozen one.
 */
#include "platform/memfd.h"
#include "platform/pages.h"
#include "transport/shm/stream.h"

#include <stdlib.h>
#include <sys/mman.h>

/* For the whole process, which the kernel allows 65,530 mappings by default. */
#define MOST_BORROWED 8192

static atomic_int borrowed_count;

bool shm_lend(tl_stream *stream, const tl_loan *loan)
{
    size_t slot = loan->id % LOAN_SLOTS;
    if (!stream->area || (!stream->lent && !(stream->lent = calloc(LOAN_SLOTS, sizeof(uint64_t)))))
        return false;
    _Atomic uint64_t *dropped = &stream->theirs->dropped[slot];
    if (stream->lent[slot] && atomic_load(dropped) != stream->lent[slot])
        return stream->lent[slot] == loan->id;
    if (atomic_load_explicit(&stream->theirs->cannot_borrow, memory_order_relaxed))
        return false;
    /* Published first, or the borrower could take the new loan for one that was recalled. */
    atomic_store(dropped, 0);
    atomic_store(&stream->mine->lent[slot], loan->id);
    struct shm_message message = {SHM_LOAN, loan->id, loan->file_offset, loan->address, loan->size};
    stream->lent[slot] = shm_post(stream, message, loan->fd) ? loan->id : 0;
    return stream->lent[slot];
}

/* An exchange, not a store: its acquire keeps the owner's later writes to the memory behind it. */
static void withdraw(tl_stream *stream, size_t slot)
{
    stream->lent[slot] = 0;
    atomic_exchange(&stream->mine->lent[slot], 0);
}

void shm_recall(tl_stream *stream, uint64_t id)
{
    for (size_t slot = 0; stream->lent && id == TL_EVERY_LOAN && slot < LOAN_SLOTS; slot++)
        withdraw(stream, slot);
    if (!stream->lent || id == TL_EVERY_LOAN || stream->lent[id % LOAN_SLOTS] != id)
        return;
    withdraw(stream, id % LOAN_SLOTS);
    atomic_fetch_add(&stream->mine->recalls, 1);
    /* If the socket is full, the borrower has other messages to wake it. */
    shm_post(stream, (struct shm_message){.kind = SHM_DOORBELL}, -1);
}

static void unmap(struct borrowed *borrowed)
{
    if (borrowed->mapping) {
        munmap(borrowed->mapping, borrowed->mapping_size);
        borrowed_count--;
    }
    *borrowed = (struct borrowed){0};
}

void shm_loan_arrived(tl_stream *stream, const struct shm_message *message, int fd)
{
    size_t slot = message->id % LOAN_SLOTS;
    if (atomic_load(&stream->theirs->lent[slot]) != message->id)
        return;
    if (!stream->borrowed)
        stream->borrowed = calloc(LOAN_SLOTS, sizeof *stream->borrowed);
    uint64_t lead = message->file_offset % page_size();
    char *mapping = NULL;
    /* The kernel leaves the descriptor out if this process has no room for it. */
    if (stream->borrowed && fd >= 0 && borrowed_count < MOST_BORROWED) {
        if (message->size <= INT64_MAX)
            mapping =
                memfd_map_untrusted(fd, message->file_offset - lead, lead + message->size, false);
        stream->may_never_borrow |= !mapping;
    }
    if (!mapping) {
        atomic_store(&stream->mine->dropped[slot], message->id);
        return;
    }
    borrowed_count++;
    unmap(&stream->borrowed[slot]);
    stream->borrowed[slot] = (struct borrowed){.id = message->id,
                                               .address = message->address,
                                               .size = message->size,
                                               .start = mapping + lead,
                                               .mapping = mapping,
                                               .mapping_size = lead + message->size};
}

void shm_tend_loans(tl_stream *stream)
{
    uint32_t recalls = atomic_load(&stream->theirs->recalls);
    bool has_recalls = stream->borrowed && recalls != stream->recalls_heeded;
    for (size_t slot = 0; has_recalls && slot < LOAN_SLOTS; slot++) {
        if (stream->borrowed[slot].id != atomic_load(&stream->theirs->lent[slot]))
            unmap(&stream->borrowed[slot]);
    }
    stream->recalls_heeded = recalls;
    atomic_store_explicit(&stream->mine->cannot_borrow,
                          stream->may_never_borrow || borrowed_count >= MOST_BORROWED,
                          memory_order_relaxed);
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
    shm_recall(stream, TL_EVERY_LOAN);
    for (size_t slot = 0; stream->borrowed && slot < LOAN_SLOTS; slot++)
        unmap(&stream->borrowed[slot]);
    free(stream->lent);
    free(stream->borrowed);
}
