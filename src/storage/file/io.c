/* Reading and writing extents.
 *
 * Direct I/O needs aligned offsets, lengths and memory. Other extents go through an aligned buffer.
 * Their partial first and last pages are written through the page cache, in pages that no direct
 * write of ours touches, so the bytes beside them are never rewritten and the file never grows too
 * far.
 */
#include "memory/device/device.h"
#include "platform/copy.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/util.h"
#include "platform/vector.h"
#include "storage/file/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#define BOUNCE_SIZE MIB
#define GROUP_SIZE 256
#define TURN_BYTES (4 * MIB) /* between two chances to cancel */
#define LONG_BATCH MIB       /* shorter batches do not queue behind longer ones */
#define MIN_PREFETCHED (128 * KIB)
#define PREFETCH_SLICE (512 * KIB) /* fits in a core's own cache */

/* What is left to move of one range of a file. */
struct span {
    struct file *file;
    bool writes;
    uint64_t offset;
    tl_vector memory;
    tl_job *job;
    struct iovec bounce; /* the whole pages that an unaligned read in a group arrives in */
};

/* Spans that are handed to the ring together. */
struct group {
    struct span spans[GROUP_SIZE];
    size_t count;
    size_t bounced;  /* bytes of the worker's buffer that they take */
    bool has_missed; /* a read was not in the page cache, so the rest are unlikely to be */
};

static void advance(struct span *span, size_t bytes)
{
    span->offset += bytes;
    vector_consume(&span->memory, bytes);
}

/* `result` is 0 at the end of the file, or a negated errno. */
static tl_status span_failed(const struct span *span, int64_t result)
{
    if (result == -EFAULT && span->memory.is_file_backed)
        span->job->note_fault(span->job);
    errno = result ? (int)-result : ENOSPC;
    if (!result && !span->writes)
        return FAIL(TL_ERR_RANGE,
                    "cannot read %zu bytes at offset %" PRIu64 " of '%s': that is past its end",
                    span->memory.bytes, span->offset, span->file->path);
    return FAIL(TL_ERR_IO, "cannot %s %zu bytes at offset %" PRIu64 " of '%s': %m",
                span->writes ? "write" : "read", span->memory.bytes, span->offset,
                span->file->path);
}

static tl_status finish(struct span *span, int fd)
{
    while (span->memory.bytes) {
        /* A direct read comes up short only at the end, and cannot be resumed from there. */
        if (span->file->is_direct && !span->writes && span->offset % span->file->alignment)
            return span_failed(span, 0);
        ssize_t moved = (span->writes ? pwritev : preadv)(
            fd, span->memory.next, (int)MIN(span->memory.count, IOV_MAX), (off_t)span->offset);
        if (moved > 0)
            advance(span, (size_t)moved);
        else if (moved == 0 || errno != EINTR)
            return span_failed(span, moved ? -errno : 0);
    }
    return TL_OK;
}

/* The kernel holds the file's lock while it copies. Fetching the next slice first lets one worker
 * wait for memory while another has the lock. */
static tl_status write_prefetched(struct span *span)
{
    tl_status status = TL_OK;
    while (span->memory.bytes && !status) {
        struct iovec parts[GROUP_SIZE];
        struct span slice = *span;
        slice.memory = vector_take(&span->memory, parts, COUNT_OF(parts), PREFETCH_SLICE);
        span->offset += slice.memory.bytes;
        copy_warm(&slice.memory);
        status = finish(&slice, span->file->fd);
    }
    return status;
}

/* A plain call beats the ring for what the page cache has. False if part of the span is not
 * cached. */
static bool read_cached(struct span *span)
{
    ssize_t got = preadv2(span->file->fd, span->memory.next, (int)MIN(span->memory.count, IOV_MAX),
                          (off_t)span->offset, RWF_NOWAIT);
    advance(span, (size_t)MAX(got, 0));
    return !span->memory.bytes;
}

static size_t offset_in_page(const struct span *span)
{
    return span->offset % span->file->alignment;
}

static size_t aligned_size(const struct span *span)
{
    return roundup(offset_in_page(span) + span->memory.bytes, span->file->alignment);
}

/* `got` bytes have been read into `bounce`, from the start of the span's first page. */
static tl_status copy_from_bounce(const char *bounce, size_t got, struct span *span)
{
    size_t lead = offset_in_page(span);
    struct iovec part;
    tl_vector arrived = vector_of(&part, bounce + lead, MAX(got, lead) - lead);
    span->offset += copy_vector(&span->memory, &arrived, SIZE_MAX);
    return span->memory.has_faulted ? span_failed(span, -EFAULT) : TL_OK;
}

/* `bounce` holds the span's pages, or BOUNCE_SIZE. */
static tl_status read_unaligned(char *bounce, struct span *span)
{
    tl_status status = TL_OK;
    while (span->memory.bytes && !status) {
        size_t lead = offset_in_page(span), size = MIN(aligned_size(span), BOUNCE_SIZE);
        ssize_t got =
            TEMP_FAILURE_RETRY(pread(span->file->fd, bounce, size, (off_t)(span->offset - lead)));
        if (got <= (ssize_t)lead)
            return span_failed(span, got < 0 ? -errno : 0);
        status = copy_from_bounce(bounce, (size_t)got, span);
    }
    return status;
}

static tl_file_operation operation_for(const struct span *span)
{
    int fd = span->file->fd;
    if (span->bounce.iov_len)
        return (tl_file_operation){fd, 1, &span->bounce, span->offset - offset_in_page(span)};
    return (tl_file_operation){fd, (unsigned)MIN(span->memory.count, IOV_MAX), span->memory.next,
                               span->offset};
}

/* Moves the rest of a span, of which the ring has moved `moved` bytes. */
static tl_status complete(struct span *span, size_t moved)
{
    char *bounce = span->bounce.iov_base;
    if (bounce) {
        tl_status status = moved ? copy_from_bounce(bounce, moved, span) : TL_OK;
        return status ?: read_unaligned(bounce, span);
    }
    advance(span, moved);
    return finish(span, span->file->fd);
}

static tl_status run_group(struct file_worker *worker, struct group *group)
{
    tl_file_operation operations[GROUP_SIZE];
    size_t count = group->count;
    group->count = group->bounced = 0;
    bool uses_ring = count > 1 && worker_has_ring(worker);
    if (uses_ring) {
        for (size_t i = 0; i < count; i++)
            operations[i] = operation_for(&group->spans[i]);
        worker->uring->run(worker->ring, group->spans->writes, operations, count);
    }
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++) {
        struct span *span = &group->spans[i];
        int64_t result = uses_ring ? operations[i].result : 0;
        if (result < 0 && result != -EAGAIN && result != -EINTR && result != -ECANCELED)
            return span_failed(span, result);
        status = complete(span, (size_t)MAX(result, 0));
    }
    return status;
}

static bool is_aligned(const struct span *span)
{
    uint64_t bits = span->offset;
    for (size_t i = 0; i < span->memory.count; i++)
        bits |= (uintptr_t)span->memory.next[i].iov_base | span->memory.next[i].iov_len;
    return bits % span->file->alignment == 0;
}

/* Gives the file a second descriptor, without O_DIRECT. If the process has none to spare, `cached`
 * stays -1 for a file that we opened; for a caller's descriptor, this waits. After TL_ERR_CANCELLED
 * the job has been left. */
static tl_status open_cached(struct file_worker *worker, const struct span *span, int *cached)
{
    const struct file *file = span->file;
    tl_job *job = span->job;
    char link[FD_LINK_SIZE];
    int flags = O_WRONLY | O_CLOEXEC | (file->open_flags & O_SYNC);
    *cached = FD_OPEN_BLOCKING(open(file_link(file->fd, link), flags));
    if (*cached >= 0 || (fd_is_shortage(errno) && !file->is_callers))
        return TL_OK;
    if (!fd_is_shortage(errno))
        return span_failed(span, -errno);
    job->leave(job);
    *cached = file_open_retrying(worker, job, AT_FDCWD, link, flags, 0);
    int error = errno;
    if (!job->enter(job))
        return FAIL(TL_ERR_CANCELLED, "it was cancelled");
    /* The caller may have closed its descriptor meanwhile, and ours have taken the number. */
    return *cached < 0 ? span_failed(span, -error) : file_check(file);
}

/* Turns O_DIRECT off for one write. Other workers' calls go through the page cache meanwhile, which
 * only makes them slower. */
static tl_status write_without_direct(struct span *span)
{
    struct file *file = span->file;
    pthread_mutex_lock(&file->flags_lock);
    tl_status status = fcntl(file->fd, F_SETFL, file->open_flags & ~O_DIRECT)
                           ? span_failed(span, -errno)
                           : finish(span, file->fd);
    fcntl(file->fd, F_SETFL, file->open_flags);
    pthread_mutex_unlock(&file->flags_lock);
    return status;
}

static tl_status write_unaligned(struct file_worker *worker, struct span *span)
{
    struct file *file = span->file;
    int cached = -1;
    tl_status status = TL_OK;
    while (span->memory.bytes && !status) {
        size_t left = span->memory.bytes, lead = span->offset % file->alignment;
        bool is_partial_page = lead || left < file->alignment;
        size_t size = is_partial_page ? MIN(left, file->alignment - lead)
                                      : MIN(left - left % file->alignment, BOUNCE_SIZE);
        if (is_partial_page && cached < 0 && (status = open_cached(worker, span, &cached)))
            break;
        struct iovec part;
        tl_vector space = vector_of(&part, worker->bounce, size);
        copy_vector(&space, &span->memory, size);
        if (span->memory.has_faulted) {
            status = span_failed(span, -EFAULT);
            break;
        }
        struct span piece = {file, true, span->offset, vector_of(&part, worker->bounce, size)};
        status = is_partial_page && cached < 0
                     ? write_without_direct(&piece)
                     : finish(&piece, is_partial_page ? cached : file->fd);
        span->offset += size;
    }
    fd_close(&cached);
    return status;
}

static tl_status move_on_gpu(struct span span, int gpu)
{
    while (span.memory.bytes) {
        const struct iovec *part = span.memory.next;
        int64_t moved = device_file_move(span.file->gpu_file, span.writes, gpu,
                                         (uintptr_t)part->iov_base, part->iov_len, span.offset);
        if (moved <= 0)
            return span_failed(&span, moved);
        advance(&span, (size_t)moved);
    }
    return TL_OK;
}

static tl_status join_group(struct file_worker *worker, struct group *group, struct span span)
{
    group->spans[group->count++] = span;
    return group->count == GROUP_SIZE ? run_group(worker, group) : TL_OK;
}

/* Short reads share the buffer, so that the ring has many in flight. */
static tl_status read_bounced(struct file_worker *worker, struct group *group, struct span span)
{
    size_t size = aligned_size(&span);
    tl_status status = group->bounced + size > BOUNCE_SIZE ? run_group(worker, group) : TL_OK;
    if (status || !worker->uring || size > BOUNCE_SIZE)
        return status ?: read_unaligned(worker->bounce, &span);
    span.bounce = (struct iovec){worker->bounce + group->bounced, size};
    group->bounced += size;
    return join_group(worker, group, span);
}

static tl_status move_span(struct file_worker *worker, struct group *group, struct span span)
{
    const struct file *file = span.file;
    if (file->is_direct && !is_aligned(&span)) {
        if (!worker->bounce && !(worker->bounce = aligned_alloc(64 * KIB, BOUNCE_SIZE)))
            return FAIL_NO_MEMORY("an aligned buffer");
        return span.writes ? write_unaligned(worker, &span) : read_bounced(worker, group, span);
    }
    if (span.writes && file->writes_in_turn && span.memory.bytes >= MIN_PREFETCHED)
        return write_prefetched(&span);
    /* A ring would pass a cached write on to a kernel thread, which is slower than a plain call. */
    if (!worker->uring || (span.writes && !file->is_direct))
        return finish(&span, file->fd);
    if (!file->is_direct && !group->has_missed && !(group->has_missed = !read_cached(&span)))
        return TL_OK;
    return join_group(worker, group, span);
}

/* Without a ring, only posix_fadvise() keeps the disk's queue full. */
static tl_status read_each_row(struct file_worker *worker, struct group *group, struct span span,
                               const tl_extent *rows)
{
    struct iovec parts[GROUP_SIZE];
    size_t used = 0;
    for (uint64_t row = 0; !worker->uring && row < rows->size / rows->row_size; row++)
        posix_fadvise(span.file->fd, (off_t)(rows->offset + row * rows->stride),
                      (off_t)rows->row_size, POSIX_FADV_WILLNEED);
    tl_status status = TL_OK;
    for (uint64_t done = 0; span.memory.bytes && !status;) {
        struct span piece = span;
        piece.offset += done / rows->row_size * rows->stride + done % rows->row_size;
        piece.memory = vector_take(&span.memory, parts + used, COUNT_OF(parts) - used,
                                   rows->row_size - done % rows->row_size);
        done += piece.memory.bytes;
        used += piece.memory.count;
        status = move_span(worker, group, piece);
        if (!status && (used == COUNT_OF(parts) || !span.memory.bytes)) {
            status = run_group(worker, group);
            used = 0;
        }
    }
    return status;
}

static tl_status move_extent(struct file_worker *worker, struct group *group, struct span span,
                             const tl_extent *extent)
{
    if (extent->gpu >= 0)
        return move_on_gpu(span, extent->gpu);
    if (!extent->stride)
        return move_span(worker, group, span);
    tl_status status = rows_read_mapped(extent);
    return status == TL_PENDING ? read_each_row(worker, group, span, extent) : status;
}

static tl_status move(struct file_worker *worker, tl_job *job, tl_extent *extents, size_t count,
                      bool writes)
{
    if (!job->enter(job))
        return FAIL(TL_ERR_CANCELLED, "it was cancelled");
    struct group group;
    group.count = group.bounced = 0;
    group.has_missed = false;
    tl_status status = TL_OK;
    for (tl_extent *extent = extents; extent < extents + count && !status; extent++) {
        struct file *file = extent->draft ? file_of_draft(extent->draft) : extent->item;
        if (file->is_atomic)
            status = FAIL(TL_ERR_DENIED,
                          "'%s' is registered to be published; register it again to "
                          "read it",
                          file->path);
        else if (extent == extents || extent[-1].item != extent->item)
            status = file_check(file);
        tl_vector memory = {extent->parts, extent->part_count, extent->size, !writes,
                            extent->is_file_backed};
        struct span span = {file, writes, extent->offset, memory, job};
        if (!status)
            status = move_extent(worker, &group, span, extent);
    }
    if (!status)
        status = run_group(worker, &group);
    if (status != TL_ERR_CANCELLED)
        job->leave(job);
    return status;
}

tl_status file_read(void *worker, tl_job *job, tl_extent *extents, size_t count)
{
    return move(worker, job, extents, count, false);
}

bool file_read_cached(tl_extent *extents, size_t count)
{
    for (tl_extent *extent = extents; extent < extents + count; extent++) {
        bool is_new = extent == extents || extent[-1].item != extent->item;
        tl_vector memory = {extent->parts, extent->part_count, extent->size};
        struct span span = {extent->item, false, extent->offset, memory};
        if ((is_new && file_check(span.file)) || !read_cached(&span))
            return false;
    }
    return true;
}

static int by_offset(const void *a, const void *b)
{
    uint64_t left = ((const tl_extent *)a)->offset, right = ((const tl_extent *)b)->offset;
    return (left > right) - (left < right);
}

/* Waiters for the kernel's lock on a file spin, so all but one wait here. Writing in order keeps
 * the page cache's bookkeeping for each large page in the processor's cache. */
static tl_status write_in_turn(struct file_worker *worker, tl_job *job, tl_extent *extents,
                               size_t count)
{
    struct file *file = extents->item;
    qsort(extents, count, sizeof *extents, by_offset);
    tl_status status = TL_OK;
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += extents[i].size;
    sem_t *writers = &file->cached_writers[total >= LONG_BATCH];
    TEMP_FAILURE_RETRY(sem_wait(writers));
    for (size_t done = 0, taken; done < count && !status; done += taken) {
        uint64_t bytes = 0;
        for (taken = 0; done + taken < count && taken < GROUP_SIZE && bytes < TURN_BYTES; taken++)
            bytes += extents[done + taken].size;
        status = move(worker, job, extents + done, taken, true);
    }
    sem_post(writers);
    return status;
}

tl_status file_write(void *worker, tl_job *job, tl_extent *extents, size_t count)
{
    if (((struct file *)extents->item)->writes_in_turn)
        return write_in_turn(worker, job, extents, count);
    tl_status status = move(worker, job, extents, count, true);
    /* Starts the disk on each part now, so that the sync at the end is short. */
    if (!status && extents->draft)
        sync_file_range(file_of_draft(extents->draft)->fd, (off_t)extents->offset,
                        (off_t)extents->size, SYNC_FILE_RANGE_WRITE);
    return status;
}
