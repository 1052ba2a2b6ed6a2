/* The loop that all copy kernels share; each inlines it around its own way to move a cache line.
 *
 * Scattered blocks defeat the hardware prefetcher, and each one starts with a TLB miss. So a second
 * cursor runs a fixed distance ahead of the copy, across block boundaries, prefetching the source.
 */
#pragma once

#include "platform/util.h"
#include "platform/vector.h"

#include <string.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

#define SOURCE_LEAD (4 * KIB)
#define DESTINATION_LEAD 8 /* blocks */
#define STEP (4 * CACHE_LINE)

typedef void move_line_fn(char *aligned_to, const char *from);

struct scout {
    const char *at, *end;
    const struct iovec *next, *last;
};

/* Prefetches the next STEP bytes, or the rest of a block if that is less. */
ALWAYS_INLINE void scout_step(struct scout *scout)
{
    if (scout->at >= scout->end) {
        if (scout->next == scout->last)
            return;
        scout->at = scout->next->iov_base;
        scout->end = scout->at + scout->next->iov_len;
        scout->next++;
        __builtin_prefetch(scout->end - 1); /* an unaligned block spills into one more line */
    }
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

/* Streaming stores need whole lines, so ragged ends are written through the cache: fetch those
 * lines early. This also starts the page walk for the block. */
ALWAYS_INLINE void prepare_destination(const struct iovec *block)
{
    char *start = block->iov_base, *end = start + block->iov_len;
    __builtin_prefetch(start, 1);
    if ((uintptr_t)end % CACHE_LINE)
        __builtin_prefetch(end - 1, 1);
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
    struct scout scout = {.next = from->next, .last = from->next + from->count};
    for (size_t lead = 0; lead < SOURCE_LEAD; lead += STEP)
        scout_step(&scout);
    /* Local copies, which the stores cannot alias. */
    tl_vector into = *to, out_of = *from;
    while (bytes) {
        size_t size = MIN(bytes, MIN(into.next->iov_len, out_of.next->iov_len));
        if (into.count > DESTINATION_LEAD)
            prepare_destination(into.next + DESTINATION_LEAD);
        copy_range(into.next->iov_base, out_of.next->iov_base, size, &scout, move_line);
        vector_consume(&into, size);
        vector_consume(&out_of, size);
        bytes -= size;
    }
    *to = into;
    *from = out_of;
}
