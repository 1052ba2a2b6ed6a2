/* Allocating, for the test and for the library. */
#include "memory/cuda/calls.h"
#include "model.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define EVERY_GPU ((1u << STANDIN_GPUS) - 1)
#define PINNED_SKEW 512 /* real drivers do not give out whole pages either */
#define DIRTY_BYTES ((size_t)1 << 16)
#define TOO_MUCH ((size_t)1 << 37)

static uint64_t allocate(int gpu, enum standin_kind kind, size_t size, size_t step)
{
    static const enum span_kind kinds[] = {
        [STANDIN_BLOCK] = SPAN_BLOCK,          [STANDIN_CHUNKS] = SPAN_CHUNK,
        [STANDIN_PRIVATE_CHUNKS] = SPAN_CHUNK, [STANDIN_POOLED] = SPAN_POOLED,
        [STANDIN_MANAGED] = SPAN_MANAGED,      [STANDIN_CLOSED_CHUNKS] = SPAN_CHUNK,
        [STANDIN_FABRIC_CHUNKS] = SPAN_CHUNK,  [STANDIN_ADJACENT_BLOCKS] = SPAN_BLOCK};
    int handle_types = kind == STANDIN_CHUNKS          ? HANDLE_TYPE_FD
                       : kind == STANDIN_FABRIC_CHUNKS ? HANDLE_TYPE_FABRIC
                                                       : 0;
    step = kinds[kind] != SPAN_CHUNK && kind != STANDIN_ADJACENT_BLOCKS ? size : step ?: (size_t)2 << 20;
    size = roundup(size, step);
    unsigned users = kind == STANDIN_MANAGED         ? EVERY_GPU
                     : kind == STANDIN_CLOSED_CHUNKS ? 0
                                                     : 1u << gpu;
    pthread_rwlock_wrlock(&model_spans_lock);
    uint64_t address = reservation_add(size);
    for (size_t offset = 0; offset < size; offset += step)
        span_add((struct span){address + offset, step, .kind = kinds[kind], gpu, users,
                               physical_create(gpu, step, handle_types)});
    pthread_rwlock_unlock(&model_spans_lock);
    return address;
}

uint64_t standin_alloc(int gpu, enum standin_kind kind, size_t size, size_t chunk_size)
{
    if (gpu < 0 || gpu >= STANDIN_GPUS || !size)
        model_abort("cannot allocate %zu bytes on GPU %d", size, gpu);
    standin_start();
    return allocate(gpu, kind, size, chunk_size);
}

void standin_free(uint64_t address)
{
    pthread_rwlock_wrlock(&model_spans_lock);
    reservation_remove(address);
    pthread_rwlock_unlock(&model_spans_lock);
}

void standin_pin(void *address, size_t size)
{
    standin_start();
    pthread_rwlock_wrlock(&model_spans_lock);
    if (size)
        span_add((struct span){(uintptr_t)address, size, .kind = SPAN_PINNED, 0, EVERY_GPU});
    else
        span_remove(span_at((uintptr_t)address));
    pthread_rwlock_unlock(&model_spans_lock);
}

static struct {
    uint64_t address;
    int byte;
    size_t size;
} late_fill;

void standin_fill(uint64_t address, int byte, size_t size)
{
    struct span span;
    model_find_span(address, &span);
    late_fill = (__typeof__(late_fill)){address, byte, size};
    if (span.has_sync_memops || model_context_flags[span.gpu] & CUDA_CONTEXT_SYNC_MEMOPS)
        standin_finish_fill();
}

void standin_finish_fill(void)
{
    if (late_fill.size)
        memset(standin_back_door(late_fill.address), late_fill.byte, late_fill.size);
    late_fill.size = 0;
}

int model_alloc_device(uint64_t *address, size_t size)
{
    ADMIT();
    EXPECT(size, RESULT_INVALID_VALUE);
    EXPECT(size < TOO_MUCH && !model_has_fault(STANDIN_FAIL_ALLOCATIONS), RESULT_OUT_OF_MEMORY);
    *address = allocate(model_current_gpu(), STANDIN_BLOCK, size, 0);
    memset(standin_back_door(*address), 0xa5, MIN(size, DIRTY_BYTES));
    model_tally(STANDIN_DEVICE_BYTES, (int64_t)size);
    return 0;
}

int model_free_device(uint64_t address)
{
    ADMIT();
    struct span span;
    if (!model_find_span(address, &span) || span.address != address || span.kind != SPAN_BLOCK)
        model_abort("freeing device memory that was not allocated");
    standin_free(address);
    model_tally(STANDIN_DEVICE_BYTES, -(int64_t)span.size);
    return 0;
}

int model_alloc_pinned(void **address, size_t size, unsigned flags)
{
    ADMIT();
    EXPECT(size && flags & PINNED_MAPPED, RESULT_INVALID_VALUE);
    void *block;
    EXPECT(size < TOO_MUCH && !model_has_fault(STANDIN_FAIL_ALLOCATIONS) &&
               posix_memalign(&block, 2 * PINNED_SKEW, PINNED_SKEW + size) == 0,
           RESULT_OUT_OF_MEMORY);
    *address = memset((char *)block + PINNED_SKEW, 0xa5, MIN(size, DIRTY_BYTES));
    int gpu = model_current_gpu();
    pthread_rwlock_wrlock(&model_spans_lock);
    span_add((struct span){(uintptr_t)*address, size, .kind = SPAN_PINNED, gpu,
                           flags & PINNED_PORTABLE ? EVERY_GPU : 1u << gpu});
    pthread_rwlock_unlock(&model_spans_lock);
    model_tally(STANDIN_PINNED_BYTES, (int64_t)size);
    return 0;
}

int model_free_pinned(void *address)
{
    ADMIT();
    pthread_rwlock_wrlock(&model_spans_lock);
    struct span *span = span_at((uintptr_t)address);
    if (!span || span->back_door != address || span->kind != SPAN_PINNED)
        model_abort("freeing pinned memory that was not allocated");
    model_tally(STANDIN_PINNED_BYTES, -(int64_t)span->size);
    span_remove(span);
    pthread_rwlock_unlock(&model_spans_lock);
    free((char *)address - PINNED_SKEW);
    return 0;
}

int model_find_allocation(uint64_t *base, size_t *size, uint64_t address)
{
    ADMIT();
    struct span span;
    EXPECT(model_find_span(address, &span), RESULT_NOT_FOUND);
    bool is_hidden = span.kind == SPAN_PINNED && model_has_fault(STANDIN_HIDE_PINNED_BASE);
    *base = is_hidden ? 0 : span.address;
    *size = span.size;
    return 0;
}
