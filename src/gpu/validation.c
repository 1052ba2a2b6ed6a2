/* Asking a lender whether the chunks that a copy has read are still those under its regions. */
#include "gpu/borrowed.h"

#define IDLE_INTERVAL SECOND

static void begin(struct validation *validation)
{
    validation->count = validation->asked = 0;
    validation->refusal = REFUSAL_NONE;
}

static bool add(struct validation *validation, const struct borrowed *borrowed,
                const struct borrowed_chunk *chunk)
{
    if (validation->count == validation->capacity) {
        size_t capacity = 2 * validation->capacity + 64;
        void *grown = reallocarray(validation->chunks, capacity, sizeof *validation->chunks);
        if (!grown)
            return false;
        validation->chunks = grown;
        validation->capacity = capacity;
    }
    validation->chunks[validation->count++] =
        (struct chunk_name){borrowed->name.key, chunk->address, chunk->id};
    return true;
}

static struct borrowed_chunk *chunk_at(const struct borrowed *borrowed, uint64_t address)
{
    struct borrowed_chunk *first = borrowed->chunks;
    for (size_t count = borrowed->chunk_count; count > 1; count -= count / 2)
        first += first[count / 2].address <= address ? count / 2 : 0;
    return first;
}

bool validation_list(struct validation *validation, struct borrower *borrower,
                     const struct pieces *regions, int gpu, const struct segment *segments,
                     size_t count)
{
    const struct borrowed *sources[MAX_PIECES];
    size_t unlisted = 0;
    for (size_t i = 0; i < regions->count; i++) {
        sources[i] = borrower_find(borrower, regions->at[i].key, gpu);
        unlisted += sources[i]->chunk_count;
    }
    begin(validation);
    uint64_t listing = ++borrower->listings;
    /* A copy vouches only for the chunks that it reads, so it does not put off the idle check. */
    if (unlisted && !borrower->idle_due)
        borrower->idle_due = clock_now() + IDLE_INTERVAL;
    for (const struct segment *at = segments; at < segments + count && unlisted; at++) {
        const struct borrowed *source = sources[at->from_region];
        if (!source->chunk_count)
            continue;
        uint64_t address = at->from - source->window.shift;
        for (struct borrowed_chunk *chunk = chunk_at(source, address);; chunk++) {
            if (chunk->listing != listing && !add(validation, source, chunk))
                return false;
            unlisted -= chunk->listing != listing;
            chunk->listing = listing;
            if (address + at->size <= chunk->address + chunk->size)
                break;
        }
    }
    return true;
}

bool validation_poll(struct validation *validation, struct borrower *borrower)
{
    borrower_listen(borrower);
    if (borrower->has_ended) {
        borrower->asking = NULL;
        validation->refusal = borrower_unanswered();
    }
    if (borrower->asking)
        return false;
    if (validation->refusal || validation->asked == validation->count)
        return true;
    struct loan_validation question;
    question.kind = LOAN_VALIDATE;
    question.count = MIN(validation->count - validation->asked, MAX_VALIDATED);
    memcpy(question.chunks, validation->chunks + validation->asked,
           question.count * sizeof *question.chunks);
    validation->asked += question.count;
    borrower->asking = validation;
    borrower_send(borrower, &question, loan_validation_size(question.count));
    return false;
}

bool borrower_awaits_verdict(const struct borrower *borrower)
{
    return borrower->asking && !borrower->has_ended;
}

/* One chunk of each region is enough here, because no result depends on it. */
int64_t borrower_validate_idle(struct borrower *borrower)
{
    struct validation *idle = &borrower->idle;
    if (!borrower->idle_due || !validation_poll(idle, borrower))
        return TL_FOREVER;
    int64_t now = clock_now();
    if (now < borrower->idle_due)
        return borrower->idle_due - now;
    begin(idle);
    for (const struct borrowed *at = borrower->table; at; at = at->hh.next) {
        if (at->chunk_count)
            add(idle, at, at->chunks);
    }
    borrower->idle_due = idle->count ? now + IDLE_INTERVAL : 0;
    validation_poll(idle, borrower);
    return TL_FOREVER;
}
