/* The GPUs' address space. Device memory is a memfd, mapped once without rights at the device's
 * address and once with them for the back door. */
#include "model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define RESERVED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)
#define GAP ((size_t)1 << 16) /* after each half of a reservation */

pthread_rwlock_t model_spans_lock = PTHREAD_RWLOCK_INITIALIZER;
static struct span *spans; /* in order */
static size_t span_count;
static struct reservation *reservations;
static bool is_exposed;
static bool peers[STANDIN_GPUS][STANDIN_GPUS];

struct physical *physical_adopt(int fd, int gpu)
{
    struct stat file;
    if (fstat(fd, &file))
        model_abort("cannot examine device memory: %m");
    static _Atomic uint64_t last_id;
    struct physical *physical = model_allocate(sizeof *physical);
    *physical = (struct physical){fd, gpu, (size_t)file.st_size, .id = ++last_id, .references = 1};
    return physical;
}

struct physical *physical_create(int gpu, size_t size, int handle_types)
{
    int fd = memfd_create("standin", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)size))
        model_abort("cannot make %zu bytes of device memory: %m", size);
    struct physical *physical = physical_adopt(fd, gpu);
    physical->handle_types = handle_types;
    return physical;
}

void physical_drop(struct physical *physical)
{
    if (--physical->references == 0) {
        close(physical->fd);
        free(physical);
    }
}

static void *map(void *address, size_t size, int rights, int flags, int fd)
{
    void *mapped = mmap(address, size, rights, flags | (address ? MAP_FIXED : 0), fd, 0);
    if (mapped == MAP_FAILED)
        model_abort("cannot map %zu bytes: %m", size);
    return mapped;
}

static size_t half(size_t size)
{
    return (size + 2 * GAP - 1) / GAP * GAP;
}

uint64_t reservation_add(size_t size)
{
    struct reservation *added = model_allocate(sizeof *added);
    void *address = map(NULL, 2 * half(size), PROT_NONE, RESERVED, -1);
    *added = (struct reservation){(uintptr_t)address, size, reservations};
    reservations = added;
    return added->address;
}

struct reservation *reservation_at(uint64_t address)
{
    struct reservation *found = reservations;
    while (found && address - found->address >= found->size)
        found = found->next;
    return found;
}

/* Of the first span that ends after the address. */
static size_t position(uint64_t address)
{
    size_t low = 0;
    for (size_t high = span_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (spans[middle].address + spans[middle].size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void reservation_remove(uint64_t address)
{
    struct reservation **link = &reservations;
    while (*link && (*link)->address != address)
        link = &(*link)->next;
    struct reservation *removed = *link;
    if (!removed)
        model_abort("nothing was allocated at %#" PRIx64, address);
    for (size_t at = position(address);
         at < span_count && spans[at].address < address + removed->size;)
        span_remove(&spans[at]);
    munmap((void *)(uintptr_t)address, 2 * half(removed->size));
    *link = removed->next;
    free(removed);
}

struct span *span_at(uint64_t address)
{
    size_t at = position(address);
    return at < span_count && spans[at].address <= address && !spans[at].is_asleep ? &spans[at]
                                                                                   : NULL;
}

static int host_rights(const struct span *span)
{
    return is_exposed || span->kind == SPAN_MANAGED ? PROT_READ | PROT_WRITE : PROT_NONE;
}

void span_add(struct span span)
{
    span.back_door = (char *)(uintptr_t)span.address;
    if (span.physical) {
        map(span.back_door, span.size, host_rights(&span), MAP_SHARED, span.physical->fd);
        span.back_door += half(reservation_at(span.address)->size);
        map(span.back_door, span.size, PROT_READ | PROT_WRITE, MAP_SHARED, span.physical->fd);
    }
    size_t at = position(span.address);
    struct span *grown = realloc(spans, (span_count + 1) * sizeof *spans);
    if (!grown)
        model_abort("out of memory");
    spans = grown;
    memmove(&spans[at + 1], &spans[at], (span_count++ - at) * sizeof *spans);
    spans[at] = span;
}

void span_remove(struct span *span)
{
    if (span->physical) {
        map((void *)(uintptr_t)span->address, span->size, PROT_NONE, RESERVED, -1);
        map(span->back_door, span->size, PROT_NONE, RESERVED, -1);
        physical_drop(span->physical);
    }
    memmove(span, span + 1, (size_t)(&spans[--span_count] - span) * sizeof *span);
}

char *span_reach(int gpu, uint64_t address, size_t size)
{
    const struct span *first = span_at(address);
    for (const struct span *span = first;; span = span_at(span->address + span->size)) {
        if (!span ||
            !(span->users >> gpu & 1 || (span->kind == SPAN_BLOCK && peers[gpu][span->gpu])))
            model_abort("GPU %d may not use all of the %zu bytes at %#" PRIx64, gpu, size, address);
        if (size <= span->address + span->size - address)
            return first->back_door + (address - first->address);
    }
}

bool model_find_span(uint64_t address, struct span *span)
{
    pthread_rwlock_rdlock(&model_spans_lock);
    const struct span *found = span_at(address);
    *span = found ? *found : (struct span){0};
    pthread_rwlock_unlock(&model_spans_lock);
    return found != NULL;
}

uint64_t model_buffer_id(uint64_t address)
{
    pthread_rwlock_rdlock(&model_spans_lock);
    const struct span *span = span_at(address);
    uint64_t id = span && span->physical ? span->physical->id : 0;
    pthread_rwlock_unlock(&model_spans_lock);
    model_tally(STANDIN_ID_QUERIES, 1);
    return id;
}

void standin_swap_chunk(uint64_t address)
{
    pthread_rwlock_wrlock(&model_spans_lock);
    struct span *old = span_at(address);
    if (!old || old->kind != SPAN_CHUNK)
        model_abort("there is no chunk at %#" PRIx64, address);
    struct span fresh = *old;
    fresh.physical = physical_create(old->gpu, old->size, old->physical->handle_types);
    span_remove(old);
    span_add(fresh);
    pthread_rwlock_unlock(&model_spans_lock);
}

void standin_sleep(uint64_t address, bool is_asleep)
{
    pthread_rwlock_wrlock(&model_spans_lock);
    const struct reservation *all = reservation_at(address);
    for (size_t at = position(all->address);
         at < span_count && spans[at].address < all->address + all->size; at++)
        spans[at].is_asleep = is_asleep;
    pthread_rwlock_unlock(&model_spans_lock);
}

int model_enable_peer(int peer)
{
    ADMIT();
    int gpu = model_current_gpu();
    EXPECT(peer != gpu, RESULT_INVALID_DEVICE);
    EXPECT(!model_has_fault(STANDIN_NO_PEER_ACCESS), RESULT_NO_PEER_ACCESS);
    pthread_rwlock_wrlock(&model_spans_lock);
    bool was_enabled = peers[gpu][peer];
    peers[gpu][peer] = true;
    pthread_rwlock_unlock(&model_spans_lock);
    EXPECT(!was_enabled, RESULT_PEER_ALREADY_ENABLED);
    return 0;
}

/* Locking for writing shows ThreadSanitizer that earlier work has ended. */
void *standin_back_door(uint64_t address)
{
    pthread_rwlock_wrlock(&model_spans_lock);
    const struct span *span = span_at(address);
    char *door = span && span->physical ? span->back_door + (address - span->address) : NULL;
    pthread_rwlock_unlock(&model_spans_lock);
    return door;
}

void standin_expose(bool exposes)
{
    pthread_rwlock_wrlock(&model_spans_lock);
    is_exposed = exposes;
    for (size_t i = 0; i < span_count; i++) {
        if (spans[i].physical)
            mprotect((void *)(uintptr_t)spans[i].address, spans[i].size, host_rights(&spans[i]));
    }
    pthread_rwlock_unlock(&model_spans_lock);
}
