/* The loop that all copy kernels share; each inlines it around its own way to move a cache line.
 *
 * Scattered blocks cost a TLB miss each, and defeat the hardware prefetcher. Page walks overlap
 * only when they are issued back to back, so pages are touched in bursts, ahead of the copy. A
 * software prefetcher also runs a fixed distance ahead of the copy, over the source, across block
 * boundaries.
 */
#pragma once

#include "platform/util.h"
#include "platform/vector.h"

#include <string.h>

#define PAGE (4 * KIB)
#define BURST 16 /* pages */
#define SOURCE_LEAD (4 * KIB)

#define STEP (4 * CACHE_LINE)

typedef void move_line_fn(char *aligned_to, const char *from);

struct prefetcher {
    const char *at, *end;
    const struct iovec *next, *last;
};

ALWAYS_INLINE struct prefetcher prefetcher_start(const tl_vector *vector)
{
    return (struct prefetcher){.next = vector->next, .last = vector->next + vector->count};
}

/* Also prefetches the block's unaligned end, which may lie on one more page, and is written through
 * the cache. */
ALWAYS_INLINE bool prefetcher_next_block(struct prefetcher *prefetcher)
{
    if (prefetcher->next == prefetcher->last)
        return false;
    prefetcher->at = prefetcher->next->iov_base;
    prefetcher->end = prefetcher->at + prefetcher->next->iov_len;
    prefetcher->next++;
    if ((uintptr_t)prefetcher->end % CACHE_LINE)
        __builtin_prefetch(prefetcher->end - 1);
    return true;
}

/* Prefetches the next STEP bytes, or the rest of a block if that is less. */
ALWAYS_INLINE void prefetcher_step(struct prefetcher *prefetcher)
{
    if (prefetcher->at >= prefetcher->end && !prefetcher_next_block(prefetcher))
        return;
    if ((size_t)(prefetcher->end - prefetcher->at) >= STEP) {
        for (size_t line = 0; line < STEP; line += CACHE_LINE)
            __builtin_prefetch(prefetcher->at + line);
        prefetcher->at += STEP;
    } else {
        for (size_t line = 0; line < (size_t)(prefetcher->end - prefetcher->at); line += CACHE_LINE)
            __builtin_prefetch(prefetcher->at + line);
        prefetcher->at = prefetcher->end;
    }
}

/* Keeps one to two bursts of pages touched ahead of the copy. Positions are bytes from the copy's
 * start. */
struct tlb_warmer {
    struct prefetcher prefetcher;
    size_t touched, next_burst;
    uintptr_t last_page;
};

ALWAYS_INLINE void touch_burst(struct tlb_warmer *tlb_warmer)
{
    struct prefetcher *prefetcher = &tlb_warmer->prefetcher;
    tlb_warmer->next_burst = tlb_warmer->touched;
    for (int page = 0; page < BURST; page++) {
        if (prefetcher->at >= prefetcher->end && !prefetcher_next_block(prefetcher)) {
            tlb_warmer->touched = SIZE_MAX;
            return;
        }
        size_t size = MIN(PAGE, (size_t)(prefetcher->end - prefetcher->at));
        /* A line that is fetched for nothing slows a streaming store to it. */
        if ((uintptr_t)prefetcher->at / PAGE != tlb_warmer->last_page ||
            (uintptr_t)prefetcher->at % CACHE_LINE)
            __builtin_prefetch(prefetcher->at);
        tlb_warmer->last_page = (uintptr_t)prefetcher->at / PAGE;
        prefetcher->at += size;
        tlb_warmer->touched += size;
    }
}

ALWAYS_INLINE struct tlb_warmer tlb_warmer_start(const tl_vector *vector)
{
    struct tlb_warmer tlb_warmer = {.prefetcher = prefetcher_start(vector)};
    touch_burst(&tlb_warmer);
    return tlb_warmer;
}

ALWAYS_INLINE void copy_range(char *to, const char *from, size_t size,
                              struct prefetcher *prefetcher, move_line_fn *move_line)
{
    size_t done = MIN(-(uintptr_t)to % CACHE_LINE, size);
    if (done)
        memmove(to, from, done);
    for (; size - done >= STEP; done += STEP) {
        prefetcher_step(prefetcher);
        for (size_t line = 0; line < STEP; line += CACHE_LINE)
            move_line(to + done + line, from + done + line);
    }
    if (size % STEP || (uintptr_t)to % CACHE_LINE) {
        prefetcher_step(prefetcher);
        for (; size - done >= CACHE_LINE; done += CACHE_LINE)
            move_line(to + done, from + done);
        memmove(to + done, from + done, size - done);
    }
}

ALWAYS_INLINE void copy_loop(tl_vector *to, tl_vector *from, size_t bytes, move_line_fn *move_line)
{
    struct tlb_warmer source = tlb_warmer_start(from), destination = tlb_warmer_start(to);
    struct prefetcher prefetcher = prefetcher_start(from);
    for (size_t lead = 0; lead < SOURCE_LEAD; lead += STEP)
        prefetcher_step(&prefetcher);
    /* Local copies, which the stores cannot alias. */
    tl_vector into = *to, out_of = *from;
    for (size_t done = 0, size; done < bytes; done += size) {
        if (done >= source.next_burst)
            touch_burst(&source);
        if (done >= destination.next_burst)
            touch_burst(&destination);
        size = MIN(bytes, MIN(source.next_burst, destination.next_burst)) - done;
        size = MIN(size, MIN(into.next->iov_len, out_of.next->iov_len));
        copy_range(into.next->iov_base, out_of.next->iov_base, size, &prefetcher, move_line);
        vector_consume(&into, size);
        vector_consume(&out_of, size);
    }
    *to = into;
    *from = out_of;
}
