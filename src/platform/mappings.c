#include "platform/mappings.h"

#include "platform/copy_guarded.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

/* struct procmap_query and PROCMAP_QUERY, of Linux 6.11; older headers lack them. */
struct mapping_query {
    uint64_t size, query_flags, query_address;
    uint64_t start, end, flags, page_size, offset, inode;
    uint32_t device_major, device_minor, name_size, build_id_size;
    uint64_t name_address, build_id_address;
};

#define QUERY_MAPPING _IOWR('f', 17, struct mapping_query)
enum { QUERIED_READABLE = 1, QUERIED_WRITABLE = 2 };

struct mapping {
    uint64_t start, end;
    bool is_readable, is_writable, is_file_backed;
};

/* /proc/self/maps. A kernel that cannot be queried gives it as text, which is read only as far as
 * the highest address that is asked for. */
struct maps {
    int fd;
    bool is_text;
    struct mapping latest;
    struct mapping *listed; /* in order */
    size_t count, capacity;
    char text[2 * PATH_MAX];
    size_t parsed, filled;
};

static bool begins_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

/* Anonymous shared memory has an inode too, but nobody can shorten it; nor a sealed allocation of
 * ours, nor a driver's pinned pages. */
static bool can_lose_pages(uint64_t inode, const char *name)
{
    struct stat file;
    return inode && !begins_with(name, "/dev/zero (deleted)") && !begins_with(name, "/SYSV") &&
           !begins_with(name, "[anon_shmem:") && !begins_with(name, "/anon_hugepage") &&
           !begins_with(name, "/memfd:towline-memory") &&
           !(begins_with(name, "/dev/") && !stat(name, &file) && S_ISCHR(file.st_mode));
}

/* TL_ERR_RANGE if nothing is mapped there, and TL_ERR_UNSUPPORTED if the kernel does not say. */
static tl_status query(const struct maps *maps, uint64_t address, struct mapping *found)
{
    char name[PATH_MAX] = "";
    struct mapping_query asked = {sizeof asked, .query_address = address, .name_size = sizeof name,
                                  .name_address = (uintptr_t)name};
    if (ioctl(maps->fd, QUERY_MAPPING, &asked))
        return errno == ENOENT ? TL_ERR_RANGE : TL_ERR_UNSUPPORTED;
    *found = (struct mapping){asked.start, asked.end, asked.flags & QUERIED_READABLE,
                              asked.flags & QUERIED_WRITABLE, can_lose_pages(asked.inode, name)};
    return TL_OK;
}

/* NULL at the end, or on failure. */
static char *next_line(struct maps *maps)
{
    char *end;
    while (!(end = memchr(maps->text + maps->parsed, '\n', maps->filled - maps->parsed))) {
        memmove(maps->text, maps->text + maps->parsed, maps->filled -= maps->parsed);
        maps->parsed = 0;
        if (maps->filled >= sizeof maps->text)
            return NULL;
        ssize_t got = read(maps->fd, maps->text + maps->filled, sizeof maps->text - maps->filled);
        if (got <= 0)
            return NULL;
        maps->filled += (size_t)got;
    }
    char *line = maps->text + maps->parsed;
    *end = '\0';
    maps->parsed = (size_t)(end + 1 - maps->text);
    return line;
}

/* A line is "start-end rights offset device inode name". */
static bool list_next(struct maps *maps)
{
    char *next = next_line(maps);
    if (next && maps->count == maps->capacity) {
        size_t capacity = 2 * maps->capacity + 256;
        struct mapping *listed = realloc(maps->listed, capacity * sizeof *listed);
        if (!listed)
            return false;
        maps->listed = listed;
        maps->capacity = capacity;
    }
    const char *device = next ? strchr(next, ':') : NULL;
    if (!device)
        return false;
    uint64_t start = strtoull(next, &next, 16), end = strtoull(next + 1, &next, 16);
    const char *rights = next + 1;
    uint64_t inode = strtoull(device + strcspn(device, " "), &next, 10);
    maps->listed[maps->count++] = (struct mapping){start, end, rights[0] == 'r', rights[1] == 'w',
                                                   can_lose_pages(inode, next + strspn(next, " "))};
    return true;
}

/* A gap in the text proves nothing, since qemu-user leaves mappings out. */
static tl_status search_text(struct maps *maps, uint64_t address, struct mapping *found)
{
    while (!maps->count || maps->listed[maps->count - 1].end <= address) {
        if (!list_next(maps))
            return TL_ERR_UNSUPPORTED;
    }
    const struct mapping *mapping = maps->listed;
    for (size_t left = maps->count; left > 1; left -= left / 2) {
        if (mapping[left / 2].start <= address)
            mapping += left / 2;
    }
    if (address < mapping->start || address >= mapping->end)
        return TL_ERR_UNSUPPORTED;
    *found = *mapping;
    return TL_OK;
}

/* Makes `maps->latest` the mapping that holds the address. The errors are those of query(). */
static tl_status find(struct maps *maps, uint64_t address)
{
    if (address >= maps->latest.start && address < maps->latest.end)
        return TL_OK;
    tl_status status = maps->is_text ? TL_ERR_UNSUPPORTED : query(maps, address, &maps->latest);
    maps->is_text = status == TL_ERR_UNSUPPORTED;
    return maps->is_text ? search_text(maps, address, &maps->latest) : status;
}

/* What all the range's mappings allow, and whether any is a file's. */
static tl_status combine_mappings(struct maps *maps, uint64_t start, uint64_t end,
                                  struct mapping *whole)
{
    *whole = (struct mapping){.is_readable = true, .is_writable = true};
    for (uint64_t address = start; address < end; address = maps->latest.end) {
        tl_status status = find(maps, address);
        if (status)
            return status;
        whole->is_readable &= maps->latest.is_readable;
        whole->is_writable &= maps->latest.is_writable;
        whole->is_file_backed |= maps->latest.is_file_backed;
    }
    return TL_OK;
}

/* Where /proc does not say, only the two ends can be tried, because touching every page would
 * commit them all. Guarded copies then make up for what is not known. */
static tl_status probe(uint64_t start, uint64_t end, bool for_writing, struct mapping *whole)
{
    const char *first = (const char *)(uintptr_t)start, *last = (const char *)(uintptr_t)end - 1;
    size_t lead = start % page_size();
    if (msync((void *)(first - lead), end - start + lead, MS_ASYNC) && errno == ENOMEM)
        return TL_ERR_RANGE;
    *whole = (struct mapping){
        .is_readable = page_is_usable(first, false) && page_is_usable(last, false),
        .is_writable = for_writing && page_is_usable(first, true) && page_is_usable(last, true),
        .is_file_backed = true};
    return TL_OK;
}

static tl_status check(struct maps *maps, uint64_t start, uint64_t size, bool for_writing,
                       bool *is_file_backed)
{
    struct mapping whole;
    tl_status status = size > INTPTR_MAX || size > UINTPTR_MAX - start
                           ? TL_ERR_RANGE
                           : combine_mappings(maps, start, start + size, &whole);
    if (status == TL_ERR_UNSUPPORTED)
        status = probe(start, start + size, for_writing, &whole);
    if (!status && whole.is_readable && (whole.is_writable || !for_writing)) {
        *is_file_backed = whole.is_file_backed;
        return TL_OK;
    }
    return FAIL(status ?: TL_ERR_DENIED, "cannot register %" PRIu64 " bytes at %#" PRIx64 ": %s",
                size, start,
                status              ? "they are not all mapped"
                : whole.is_readable ? "this process cannot write them all; register them read-only"
                                    : "this process cannot read them all; is it a GPU's?");
}

tl_status mappings_check(const uint64_t *addresses, const uint64_t *sizes, size_t count,
                         bool for_writing, bool *is_file_backed)
{
    struct maps maps = {.fd = FD_OPEN(open("/proc/self/maps", O_RDONLY | O_CLOEXEC))};
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++)
        status = check(&maps, addresses[i], sizes[i], for_writing, &is_file_backed[i]);
    fd_close(&maps.fd);
    free(maps.listed);
    return status;
}

bool mappings_look_resident_and_private(uint64_t address, uint64_t size)
{
    const uint64_t samples = 32, present = UINT64_C(1) << 63, exclusive = UINT64_C(1) << 56;
    int pagemap = FD_OPEN(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
    bool looks_so = pagemap >= 0;
    for (uint64_t i = 0, entry; looks_so && i < samples; i++) {
        uint64_t page = (address + (size - 1) / (samples - 1) * i) / page_size();
        looks_so = pread(pagemap, &entry, sizeof entry, (off_t)(page * sizeof entry)) > 0 &&
                   (entry & present) && (entry & exclusive);
    }
    fd_close(&pagemap);
    return looks_so;
}
