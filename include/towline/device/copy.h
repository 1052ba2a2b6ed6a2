/* A group's copy, in 16-byte loads and stores whatever the alignment of its two ends.
 *
 * It touches no byte outside its two ranges, which do not overlap. It neither synchronises nor
 * fences, and which thread moves which byte is unspecified.
 *
 * No pointer here is `restrict`: that would allow loads through the read-only cache, which an
 * acquire does not refresh.
 */
#ifndef TOWLINE_DEVICE_COPY_H
#define TOWLINE_DEVICE_COPY_H

#include "group.h"

/* The loads that a thread has in flight, at 4 registers each. An even number. */
#ifndef TL_COPY_DEPTH
#define TL_COPY_DEPTH 8
#endif

/* One thread's column of a table that is `width` words wide, so that neighbours' accesses coalesce.
 * Words that are not loaded are zeroed, or the compiler would keep them alive, and spill. */
TL_DEVICE void tl_copy_column(tl_word *to, const tl_word *from, tl_u64 words, tl_u32 column,
                              tl_u32 width)
{
    TL_NO_UNROLL
    for (tl_u64 first = column; first < words; first += TL_COPY_DEPTH * width) {
        tl_u32 left = (tl_u32)tl_min(words - first, TL_COPY_DEPTH * width);
        tl_word held[TL_COPY_DEPTH] = {};
        TL_UNROLL
        for (tl_u32 i = 0; i < TL_COPY_DEPTH; i++)
            if (i * width < left)
                held[i] = from[first + i * width];
        tl_await_words(held, TL_COPY_DEPTH);
        TL_UNROLL
        for (tl_u32 i = 0; i < TL_COPY_DEPTH; i++)
            if (i * width < left)
                to[first + i * width] = held[i];
    }
}

TL_DEVICE tl_u32 tl_funnel(tl_u32 low, tl_u32 high, tl_u32 bits)
{
    return (tl_u32)(((tl_u64)high << 32 | low) >> bits);
}

/* The 16 bytes that begin `shift` bytes into a pair of words. It selects, because an index that is
 * not constant would move the words from registers to memory. */
TL_DEVICE tl_word tl_splice(tl_word low, tl_word high, tl_u32 shift)
{
    bool by_8 = shift & 8, by_4 = shift & 4;
    tl_u32 a = by_8 ? low.z : low.x, b = by_8 ? low.w : low.y, c = by_8 ? high.x : low.z;
    tl_u32 d = by_8 ? high.y : low.w, e = by_8 ? high.z : high.x, f = by_8 ? high.w : high.y;
    tl_u32 bits = (shift & 3) * 8;
    tl_word word;
    word.x = tl_funnel(by_4 ? b : a, by_4 ? c : b, bits);
    word.y = tl_funnel(by_4 ? c : b, by_4 ? d : c, bits);
    word.z = tl_funnel(by_4 ? d : c, by_4 ? e : d, bits);
    word.w = tl_funnel(by_4 ? e : d, by_4 ? f : e, bits);
    return word;
}

/* Reads one word more than it writes. A thread's second word is its neighbour's first, so it costs
 * a cache hit, and no thread depends on another. */
TL_DEVICE void tl_copy_shifted_column(tl_word *to, const tl_word *from, tl_u64 words, tl_u32 column,
                                      tl_u32 width, tl_u32 shift)
{
    TL_NO_UNROLL
    for (tl_u64 first = column; first < words; first += TL_COPY_DEPTH / 2 * width) {
        tl_u32 left = (tl_u32)tl_min(words - first, TL_COPY_DEPTH / 2 * width);
        tl_word held[TL_COPY_DEPTH] = {};
        TL_UNROLL
        for (tl_u32 i = 0; i < TL_COPY_DEPTH / 2; i++) {
            if (i * width < left) {
                held[2 * i] = from[first + i * width];
                held[2 * i + 1] = from[first + i * width + 1];
            }
        }
        tl_await_words(held, TL_COPY_DEPTH);
        TL_UNROLL
        for (tl_u32 i = 0; i < TL_COPY_DEPTH / 2; i++)
            if (i * width < left)
                to[first + i * width] = tl_splice(held[2 * i], held[2 * i + 1], shift);
    }
}

/* One group copies all of it. */
TL_DEVICE void tl_copy(tl_group group, void *destination, const void *source, tl_u64 size)
{
    unsigned char *to = (unsigned char *)destination;
    const unsigned char *from = (const unsigned char *)source;

    /* The words are aligned at the destination. Where the source's words lie across them, the first
     * and last of those must still be inside the source, which leaves up to 30 bytes at each end.
     */
    tl_u32 head = (0 - (tl_u32)(tl_u64)to) & 15;
    tl_u32 shift = ((tl_u32)(tl_u64)from + head) & 15;
    if (head < shift)
        head += 16;
    tl_u32 reserved = head + ((0 - shift) & 15);
    tl_u64 words = size > reserved ? (size - reserved) / 16 : 0;

    /* The caller's accesses have other types, so the compiler may think them unrelated. */
    tl_compiler_barrier();
    /* One turn, unless the group is short of threads. A width that is constant saves registers. */
    TL_NO_UNROLL
    for (tl_u32 column = group.rank; column < tl_min(group.width, words); column += group.size) {
        tl_word *to_words = (tl_word *)(to + head);
        const tl_word *from_words = (const tl_word *)(from + head - shift);
        if (shift)
            tl_copy_shifted_column(to_words, from_words, words, column, group.width, shift);
        else
            tl_copy_column(to_words, from_words, words, column, group.width);
        if (group.scope == TL_SCOPE_BLOCK) /* never short, which the compiler cannot tell */
            break;
    }

    tl_u32 loose = (tl_u32)(size - words * 16);
    TL_NO_UNROLL
    for (tl_u32 i = group.rank; i < loose; i += group.size) {
        tl_u64 at = i < head ? i : i + words * 16;
        to[at] = from[at];
    }
    tl_compiler_barrier();
}

/* Every group of the grid, or of a part, calls this with the same range, and copies its share. */
TL_DEVICE void tl_copy_share(tl_group group, void *destination, const void *source, tl_u64 size)
{
    const tl_u64 grain = 512; /* shares of an aligned range have no cache line in common */
    tl_share share = tl_group_share(group, (size + grain - 1) / grain);
    tl_u64 begin = tl_min(share.begin * grain, size), end = tl_min(share.end * grain, size);
    tl_copy(group, (char *)destination + begin, (const char *)source + begin, end - begin);
}

#endif
