/* IPC handles, and virtual memory management. */
#include "model.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HANDLE_MAGIC 0x6e69646e617473

/* The importer opens the exporter's descriptor through /proc, which works while that is stopped,
 * and fails once it has died. */
struct handle {
    uint64_t magic, inode;
    int pid, fd, gpu;
};

static uint64_t inode_of(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISREG(file.st_mode) ? file.st_ino : 0;
}

static void write_handle(void *bytes, const struct physical *physical)
{
    struct handle handle = {HANDLE_MAGIC, inode_of(physical->fd), getpid(), physical->fd,
                            physical->gpu};
    memcpy(bytes, &handle, offsetof(struct handle, gpu) + sizeof handle.gpu);
}

/* -1 unless the exporter still has that memory. */
static int open_handle(const struct handle *handle)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    struct stat file;
    return stat(path, &file) == 0 && file.st_ino == handle->inode ? open(path, O_RDWR | O_CLOEXEC)
                                                                  : -1;
}

int model_ipc_export(struct ipc_handle *bytes, uint64_t base)
{
    ADMIT();
    struct span span;
    EXPECT(model_find_span(base, &span) && span.kind == SPAN_BLOCK && span.address == base,
           RESULT_INVALID_VALUE);
    EXPECT(span.gpu == model_current_gpu(), RESULT_INVALID_CONTEXT);
    write_handle(bytes, span.physical);
    return 0;
}

int model_ipc_open(uint64_t *base, struct ipc_handle bytes, unsigned flags)
{
    ADMIT();
    struct handle handle;
    memcpy(&handle, &bytes, sizeof handle);
    int gpu = model_current_gpu();
    EXPECT(flags == IPC_ENABLE_PEER_ACCESS && handle.magic == HANDLE_MAGIC, RESULT_INVALID_VALUE);
    EXPECT(handle.pid != getpid(), RESULT_INVALID_CONTEXT);
    EXPECT(!model_has_fault(STANDIN_FAIL_IMPORTS), RESULT_MAP_FAILED);
    EXPECT(handle.gpu == gpu || !model_has_fault(STANDIN_NO_PEER_ACCESS), RESULT_NO_PEER_ACCESS);
    int fd = open_handle(&handle);
    EXPECT(fd >= 0, RESULT_INVALID_HANDLE);
    struct physical *physical = physical_adopt(fd, gpu);
    pthread_rwlock_wrlock(&model_spans_lock);
    *base = reservation_add(physical->size);
    span_add((struct span){*base, physical->size, .kind = SPAN_OPENED, gpu, 1u << gpu, physical});
    pthread_rwlock_unlock(&model_spans_lock);
    model_tally(STANDIN_IPC_MAPPINGS, 1);
    return 0;
}

int model_ipc_close(uint64_t base)
{
    ADMIT();
    struct span span;
    if (!model_find_span(base, &span) || span.kind != SPAN_OPENED || span.address != base ||
        span.gpu != model_current_gpu())
        model_abort("closing an IPC handle that this context has not opened");
    standin_free(base);
    model_tally(STANDIN_IPC_MAPPINGS, -1);
    return 0;
}

static struct physical *physical_of(uint64_t chunk)
{
    return (struct physical *)(uintptr_t)chunk;
}

int model_chunk_retain(uint64_t *chunk, void *address)
{
    ADMIT();
    if (model_is_hip_before(7, 14))
        model_abort("this version of HIP cannot retain a handle safely");
    struct span span;
    EXPECT(model_find_span((uintptr_t)address, &span) && span.kind == SPAN_CHUNK,
           RESULT_INVALID_VALUE);
    span.physical->references++;
    *chunk = (uintptr_t)span.physical;
    model_tally(STANDIN_CHUNK_HANDLES, 1);
    return 0;
}

int model_chunk_release(uint64_t chunk)
{
    ADMIT();
    physical_drop(physical_of(chunk));
    model_tally(STANDIN_CHUNK_HANDLES, -1);
    return 0;
}

int model_chunk_export(void *handle, uint64_t chunk, int type, unsigned long long flags)
{
    ADMIT();
    EXPECT(!flags && (physical_of(chunk)->handle_types & type) == type, RESULT_INVALID_VALUE);
    if (type == HANDLE_TYPE_FABRIC)
        write_handle(handle, physical_of(chunk));
    else
        EXPECT((*(int *)handle = dup(physical_of(chunk)->fd)) >= 0, RESULT_OUT_OF_MEMORY);
    return 0;
}

static int open_fabric_handle(const void *bytes, int *fd)
{
    struct handle handle;
    memcpy(&handle, bytes, sizeof handle);
    EXPECT(model_pose().is_cuda && handle.magic == HANDLE_MAGIC, RESULT_INVALID_VALUE);
    EXPECT(!model_has_fault(STANDIN_OTHER_DOMAIN), RESULT_NOT_PERMITTED);
    EXPECT((*fd = open_handle(&handle)) >= 0, RESULT_INVALID_HANDLE);
    return 0;
}

static int open_descriptor(void *descriptor, int *fd)
{
    int given = model_is_hip_before(7, 1) ? *(int *)descriptor : (int)(intptr_t)descriptor;
    EXPECT(inode_of(given), RESULT_INVALID_VALUE);
    EXPECT((*fd = fcntl(given, F_DUPFD_CLOEXEC, 0)) >= 0, RESULT_OUT_OF_MEMORY);
    return 0;
}

int model_chunk_import(uint64_t *chunk, void *handle, int type)
{
    ADMIT();
    EXPECT(type == HANDLE_TYPE_FD || type == HANDLE_TYPE_FABRIC, RESULT_INVALID_VALUE);
    EXPECT(!model_has_fault(STANDIN_FAIL_IMPORTS), RESULT_MAP_FAILED);
    int fd = -1;
    int result =
        type == HANDLE_TYPE_FD ? open_descriptor(handle, &fd) : open_fabric_handle(handle, &fd);
    if (result)
        return result;
    *chunk = (uintptr_t)physical_adopt(fd, model_current_gpu());
    model_tally(STANDIN_CHUNK_HANDLES, 1);
    return 0;
}

int model_reserve(uint64_t *address, size_t size, size_t alignment, uint64_t hint,
                  unsigned long long flags)
{
    ADMIT();
    EXPECT(size && size % (size_t)getpagesize() == 0 && !(alignment & (alignment - 1)) && !hint &&
               !flags,
           RESULT_INVALID_VALUE);
    EXPECT(size < (size_t)1 << 37, RESULT_OUT_OF_MEMORY);
    pthread_rwlock_wrlock(&model_spans_lock);
    *address = reservation_add(size);
    pthread_rwlock_unlock(&model_spans_lock);
    model_tally(STANDIN_RESERVATIONS, 1);
    return 0;
}

int model_unreserve(uint64_t address, size_t size)
{
    ADMIT();
    pthread_rwlock_wrlock(&model_spans_lock);
    const struct reservation *reservation = reservation_at(address);
    if (!reservation || reservation->size != size || span_at(address))
        model_abort("freeing addresses that are mapped, or were not reserved");
    reservation_remove(address);
    pthread_rwlock_unlock(&model_spans_lock);
    model_tally(STANDIN_RESERVATIONS, -1);
    return 0;
}

int model_map(uint64_t address, size_t size, size_t offset, uint64_t chunk,
              unsigned long long flags)
{
    ADMIT();
    struct physical *physical = physical_of(chunk);
    EXPECT(!offset && !flags && size == physical->size && size % (size_t)getpagesize() == 0,
           RESULT_INVALID_VALUE);
    pthread_rwlock_wrlock(&model_spans_lock);
    const struct reservation *reservation = reservation_at(address);
    if (!reservation || reservation != reservation_at(address + size - 1) || span_at(address))
        model_abort("mapping a chunk where there is no room for it");
    physical->references++;
    span_add((struct span){address, size, .kind = SPAN_CHUNK, physical->gpu, 0, physical});
    pthread_rwlock_unlock(&model_spans_lock);
    model_tally(STANDIN_CHUNK_MAPPINGS, 1);
    return 0;
}

static struct span *lock_chunk(uint64_t address, size_t size)
{
    pthread_rwlock_wrlock(&model_spans_lock);
    struct span *span = span_at(address);
    if (!span || span->kind != SPAN_CHUNK || span->address != address || span->size != size)
        model_abort("the range is not one whole mapping of a chunk");
    return span;
}

int model_unmap(uint64_t address, size_t size)
{
    ADMIT();
    span_remove(lock_chunk(address, size));
    pthread_rwlock_unlock(&model_spans_lock);
    model_tally(STANDIN_CHUNK_MAPPINGS, -1);
    return 0;
}

int model_set_access(uint64_t address, size_t size, const struct access_grant *grants, size_t count)
{
    ADMIT();
    EXPECT(count == 1 && grants->location.type == LOCATION_DEVICE &&
               grants->rights == ACCESS_READ_WRITE,
           RESULT_INVALID_VALUE);
    lock_chunk(address, size)->users |= 1u << grants->location.id;
    pthread_rwlock_unlock(&model_spans_lock);
    return 0;
}

int model_get_access(unsigned long long *rights, const struct location *location, uint64_t address)
{
    ADMIT();
    struct span span;
    EXPECT(model_find_span(address, &span) && span.kind == SPAN_CHUNK, RESULT_INVALID_VALUE);
    *rights = span.users >> location->id & 1 ? ACCESS_READ_WRITE : 0;
    return 0;
}
