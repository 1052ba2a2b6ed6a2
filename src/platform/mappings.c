#include "platform/mappings.h"

#include "platform/error.h"
#include "platform/pages.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From this many ranges on, reading the kernel's list once beats three system calls for each. */
#define WORTH_LISTING 512

/* The process's usable memory, in order, with neighbours joined. */
struct listing {
    struct {
        uint64_t start, end;
    } *spans;
    size_t count, capacity;
};

/* Futex calls make the kernel load a word, or add 0 to it atomically, and no sandbox denies them.
 */
static bool can_touch(const void *address, bool for_writing)
{
    uintptr_t word = (uintptr_t)address & ~(uintptr_t)(sizeof(uint32_t) - 1);
    uint32_t unused = 0;
    long result = for_writing
                      ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word,
                                FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0))
                      : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, NULL, &unused, 0);
    return result >= 0 || errno != EFAULT;
}

static tl_status check_mapped(void *address, size_t size)
{
    uintptr_t start = (uintptr_t)address, lead = start % page_size();
    if (size && (size > (uintptr_t)INTPTR_MAX || size > UINTPTR_MAX - start ||
                 (msync((void *)(start - lead), size + lead, MS_ASYNC) && errno == ENOMEM)))
        return FAIL(TL_ERR_RANGE, "cannot register %zu bytes at %p: they are not all mapped", size,
                    address);
    return TL_OK;
}

/* A GPU's addresses are mapped with none, and a file's often without writing.
 * Only the two ends are tried, because touching every page would commit them all. */
static tl_status check_rights(const char *start, size_t size, bool is_writable)
{
    if (!size)
        return TL_OK;
    const char *last = start + size - 1;
    if (can_touch(start, is_writable) && can_touch(last, is_writable))
        return TL_OK;
    bool is_readable = can_touch(start, false) && can_touch(last, false);
    return FAIL(TL_ERR_DENIED, "cannot register %zu bytes at %p: %s", size, (const void *)start,
                is_readable ? "this process cannot write them; register them read-only"
                            : "this process cannot read them; is it a GPU's?");
}

static bool add_span(struct listing *listing, uint64_t start, uint64_t end)
{
    if (listing->count && listing->spans[listing->count - 1].end == start) {
        listing->spans[listing->count - 1].end = end;
        return true;
    }
    if (listing->count == listing->capacity) {
        size_t capacity = 2 * listing->capacity + 256;
        void *spans = realloc(listing->spans, capacity * sizeof *listing->spans);
        if (!spans)
            return false;
        listing->spans = spans;
        listing->capacity = capacity;
    }
    listing->spans[listing->count].start = start;
    listing->spans[listing->count++].end = end;
    return true;
}

/* What it misses is only checked the slower way. */
static void read_listing(struct listing *listing, bool for_writing)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, maps) > 0;) {
        char *rest;
        uint64_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);
        if (rest[1] == 'r' && (!for_writing || rest[2] == 'w') && !add_span(listing, start, end))
            break;
    }
    free(line);
    fclose(maps);
}

static bool is_listed(const struct listing *listing, uint64_t address, uint64_t size)
{
    size_t at = 0;
    for (size_t left = listing->count; left > 1; left -= left / 2) {
        if (listing->spans[at + left / 2].start <= address)
            at += left / 2;
    }
    return listing->count && address >= listing->spans[at].start &&
           address < listing->spans[at].end && size <= listing->spans[at].end - address;
}

tl_status mappings_check(const uint64_t *addresses, const uint64_t *sizes, size_t count,
                         bool for_writing)
{
    struct listing listing = {0};
    if (count >= WORTH_LISTING)
        read_listing(&listing, for_writing);
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++) {
        void *start = (void *)(uintptr_t)addresses[i];
        if (!is_listed(&listing, addresses[i], sizes[i]) &&
            !(status = check_mapped(start, sizes[i])))
            status = check_rights(start, sizes[i], for_writing);
    }
    free(listing.spans);
    return status;
}
