/* Reading rows, such as a tensor's shard along its second axis, from a short-lived mapping. A read
 * call costs about a microsecond for each row, also through io_uring.
 *
 * A load from a mapping raises SIGBUS if the file has been truncated, or its disk fails, so the
 * kernel does the copy. Plain loads under a kernel file lease would be faster, but a frozen reader
 * would then hold up every writer, and could still fault when it thaws.
 */
#include "platform/copy.h"
#include "platform/error.h"
#include "platform/pages.h"
#include "platform/util.h"
#include "storage/file/file.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define ROWS_AT_ONCE 256
/* Mapping small pages costs more than a read call for each row, from this stride on. */
#define WIDE_STRIDE (12 * KIB)
/* Nanoseconds of mincore() for each page: about 2 in large folios, and 35 in small ones. */
#define SMALL_PAGE_LOOKUP 12
#define BATCHES_BETWEEN_TRIES 8
#define MIN_PAGE (4 * KIB)
#define LARGE_FOLIO (2 * MIB) /* one fault maps it, if all of it is within the mapping */

/* A mapping has zeros from the end of the file to the end of its page. */
static bool reaches(const struct file *file, uint64_t end)
{
    struct stat status;
    return !fstat(file->fd, &status) && (uint64_t)status.st_size >= end;
}

static bool are_cached(const tl_extent *rows, char *first, size_t span)
{
    unsigned char pages[TL_MAX_ROW_SPAN / MIN_PAGE + 2];
    size_t lead = rows->offset % page_size(), size = lead + span;
    if (mincore(first - lead, size, pages))
        return false;
    int shift = __builtin_ctzl(page_size());
    unsigned char all = 1;
    for (size_t start = lead; start < size; start += rows->stride) {
        for (size_t page = start >> shift; page <= (start + rows->row_size - 1) >> shift; page++)
            all &= pages[page];
    }
    return all;
}

static bool are_worth_mapping(const tl_extent *rows, char *first, size_t span)
{
    int64_t start = clock_read(CLOCK_THREAD_CPUTIME_ID);
    if (!are_cached(rows, first, span))
        return false;
    bool has_small_pages = clock_read(CLOCK_THREAD_CPUTIME_ID) - start >
                           (int64_t)(span / page_size()) * SMALL_PAGE_LOOKUP;
    if (!has_small_pages || rows->stride < WIDE_STRIDE)
        return true;
    ((struct file *)rows->item)->batches_unmapped = BATCHES_BETWEEN_TRIES;
    return false;
}

static bool copy_rows(const tl_extent *rows, char *row)
{
    tl_vector to = {rows->parts, rows->part_count, rows->size, true};
    while (to.bytes) {
        struct iovec parts[ROWS_AT_ONCE];
        tl_vector from = {parts, .is_file_backed = true};
        for (; from.count < ROWS_AT_ONCE && from.bytes < to.bytes; row += rows->stride) {
            parts[from.count++] = (struct iovec){row, rows->row_size};
            from.bytes += rows->row_size;
        }
        copy_vector(&to, &from, SIZE_MAX);
        if (from.has_faulted)
            return false;
    }
    return true;
}

tl_status rows_read_mapped(const tl_extent *rows)
{
    struct file *file = rows->item;
    if (rows->is_file_backed)
        return TL_PENDING;
    if (rows->stride >= WIDE_STRIDE && file->batches_unmapped > 0) {
        file->batches_unmapped--;
        return TL_PENDING;
    }
    uint64_t last = rows->offset + (rows->size / rows->row_size - 1) * rows->stride;
    uint64_t end = last + rows->row_size;
    size_t lead = rows->offset % LARGE_FOLIO, span = end - rows->offset;
    size_t size = roundup(lead + span, LARGE_FOLIO);
    if (!reaches(file, end))
        return TL_PENDING;
    char *mapping = mmap(NULL, size, PROT_READ, MAP_SHARED, file->fd, (off_t)(rows->offset - lead));
    if (mapping == MAP_FAILED)
        return TL_PENDING;
    tl_status status = TL_PENDING;
    if (are_worth_mapping(rows, mapping + lead, span))
        status = copy_rows(rows, mapping + lead) ? TL_OK : TL_ERR_IO;
    munmap(mapping, size);
    if (status != TL_PENDING && !reaches(file, end))
        status = TL_ERR_RANGE;
    if (status >= 0)
        return status;
    return FAIL(status, "cannot read the rows from offset %" PRIu64 " of '%s': %s", rows->offset,
                file->path,
                status == TL_ERR_RANGE ? "it was truncated meanwhile"
                                       : "it was truncated meanwhile, or its disk has failed");
}
