/* The loop that all copy kernels share; each inlines it around its own way to move a cache line.
 *
 * Scattered blocks cost a TLB miss each, and defeat the hardware prefetcher. Page walks overlap
 * only when they are issued back to back, so pages are touched in bursts, ahead of the
 * copy; that nearly doubles the speed of 4 KiB blocks. And a scout runs a fixed distance ahead
 * of the copy, across block boundaries, prefetching the source.
 */
#pragma once

#include "platform/util.h"
#include "platform/vector.h"

#include <string.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

#define PAGE (4 * KIB)
#define BURST 16 /* pages */
#define SOURCE_LEAD (4 * KIB)

#define STEP (4 * CACHE_LINE)

typedef void move_line_fn(char *aligned_to, const char *from);

struct scout {
    const char *at, *end;
    const struct iovec *next, *last;
};

ALWAYS_INLINE struct scout scout_start(const tl_vector *vector)
{
    return (struct scout){.next = vector->next, .last = vector->next + vector->count};
}

/* A ragged end is fetched here: it may lie on one more page, and it is written through the cache.
 */
ALWAYS_INLINE bool scout_next_block(struct scout *scout)
{
    if (scout->next == scout->last)
        return false;
    scout->at = scout->next->iov_base;
    scout->end = scout->at + scout->next->iov_len;
    scout->next++;
    if ((uintptr_t)scout->end % CACHE_LINE)
        __builtin_prefetch(scout->end - 1);
    return true;
}

/* Prefetches the next STEP bytes, or the rest of a block if that is less. */
ALWAYS_INLINE void scout_step(struct scout *scout)
{
    if (scout->at >= scout->end && !scout_next_block(scout))
        return;
    if ((size_t)(scout->end - scout->at) >= STEP) {
        for (size_t line = 0; line < STEP; line += CACHE_LINE)
            __builtin_prefetch(scout->at + line);
        scout->at += STEP;
    } else {
        for (size_t line = 0; line < (size_t)(scout->end - scout->at); line += CACHE_LINE)
            __builtin_prefetch(scout->at + line);
        scout->at = scout->end;
    }
}

/* Keeps one to two bursts of pages touched ahead of the copy. Positions count bytes from its start.
 */
struct pager {
    struct scout scout;
    size_t touched, next_burst;
    uintptr_t last_page;
};

ALWAYS_INLINE void touch_burst(struct pager *pager)
{
    struct scout *scout = &pager->scout;
    pager->next_burst = pager->touched;
    for (int page = 0; page < BURST; page++) {
        if (scout->at >= scout->end && !scout_next_block(scout)) {
            pager->touched = SIZE_MAX;
            return;
        }
        size_t size = MIN(PAGE, (size_t)(scout->end - scout->at));
        /* A line that is fetched for nothing slows a streaming store to it. */
        if ((uintptr_t)scout->at / PAGE != pager->last_page || (uintptr_t)scout->at % CACHE_LINE)
            __builtin_prefetch(scout->at);
        pager->last_page = (uintptr_t)scout->at / PAGE;
        scout->at += size;
        pager->touched += size;
    }
}

ALWAYS_INLINE struct pager pager_start(const tl_vector *vector)
{
    struct pager pager = {.scout = scout_start(vector)};
    touch_burst(&pager);
    return pager;
}

ALWAYS_INLINE void copy_range(char *to, const char *from, size_t size, struct scout *scout,
                              move_line_fn *move_line)
{
    size_t done = MIN(-(uintptr_t)to % CACHE_LINE, size);
    if (done)
        memmove(to, from, done);
    for (; size - done >= STEP; done += STEP) {
        scout_step(scout);
        for (size_t line = 0; line < STEP; line += CACHE_LINE)
            move_line(to + done + line, from + done + line);
    }
    if (size % STEP || (uintptr_t)to % CACHE_LINE) {
        scout_step(scout);
        for (; size - done >= CACHE_LINE; done += CACHE_LINE)
            move_line(to + done, from + done);
        memmove(to + done, from + done, size - done);
    }
}

ALWAYS_INLINE void copy_loop(tl_vector *to, tl_vector *from, size_t bytes, move_line_fn *move_line)
{
    struct pager source = pager_start(from), destination = pager_start(to);
    struct scout scout = scout_start(from);
    for (size_t lead = 0; lead < SOURCE_LEAD; lead += STEP)
        scout_step(&scout);
    /* Local copies, which the stores cannot alias. */
    tl_vector into = *to, out_of = *from;
    for (size_t done = 0, size; done < bytes; done += size) {
        if (done >= source.next_burst)
            touch_burst(&source);
        if (done >= destination.next_burst)
            touch_burst(&destination);
        size = MIN(bytes, MIN(source.next_burst, destination.next_burst)) - done;
        size = MIN(size, MIN(into.next->iov_len, out_of.next->iov_len));
        copy_range(into.next->iov_base, out_of.next->iov_base, size, &scout, move_line);
        vector_consume(&into, size);
        vector_consume(&out_of, size);
    }
    *to = into;
    *from = out_of;
}
