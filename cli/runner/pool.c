#include "runner/pool.h"

#include "memory/device/device.h"
#include "platform/error.h"
#include "platform/pages.h"
#include "platform/util.h"

#include <endian.h>
#include <inttypes.h>

#define WORD sizeof(uint64_t)
#define CHUNK (4 * KIB)

uint64_t random_at(uint64_t seed, uint64_t position)
{
    uint64_t value = (position + (seed << 40) + seed) * 0x9e3779b97f4a7c15;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
    return value ^ value >> 32;
}

/* Gives up to CHUNK bytes of a pool's contents, somewhere in `words`. */
static const char *chunk_at(uint64_t words[CHUNK / WORD + 1], uint64_t seed, uint64_t offset,
                            uint64_t size)
{
    for (uint64_t i = 0; i * WORD < offset % WORD + size; i++)
        words[i] = htole64(random_at(seed, offset / WORD + i));
    return (const char *)words + offset % WORD;
}

void pool_generate(const struct pool *pool, uint64_t offset, char *bytes, uint64_t size)
{
    uint64_t words[CHUNK / WORD + 1];
    for (uint64_t done = 0; done < size; done += CHUNK) {
        uint64_t part = MIN(CHUNK, size - done);
        memcpy(bytes + done, chunk_at(words, pool->seed, offset + done, part), part);
    }
}

bool pool_matches(const struct pool *pool, uint64_t offset, const char *bytes, uint64_t size)
{
    uint64_t words[CHUNK / WORD + 1];
    for (uint64_t done = 0; done < size; done += CHUNK) {
        uint64_t part = MIN(CHUNK, size - done);
        if (memcmp(bytes + done, chunk_at(words, pool->seed, offset + done, part), part) != 0)
            return false;
    }
    return true;
}

tl_status pool_allocate(struct pool *pool, tl_agent *agent)
{
    void *bytes;
    if (pool->is_shareable) {
        tl_status status = tl_memory_alloc(pool->size, &bytes);
        if (status)
            return status;
    } else if ((bytes = pages_allocate(pool->size))) {
        madvise(bytes, pool->size, MADV_NOHUGEPAGE);
    } else {
        return FAIL(TL_ERR_NO_MEMORY, "cannot map a pool of %" PRIu64 " bytes: %m", pool->size);
    }
    pool->bytes = bytes;
    pool->owner = tl_agent_self(agent);
    pool_generate(pool, 0, bytes, pool->size);
    return tl_register(agent, bytes, pool->size, 0, NULL, &pool->region);
}

tl_status pool_allocate_on_gpu(struct pool *pool, tl_agent *agent, int gpu)
{
    pool->gpu = gpu;
    pool->owner = tl_agent_self(agent);
    return device_alloc(gpu, pool->size, &pool->gpu_address)
               ?: tl_register(agent, (void *)(uintptr_t)pool->gpu_address, pool->size,
                              TL_REGION_ON_GPU(gpu), NULL, &pool->region);
}

void pool_free(struct pool *pool)
{
    if (pool->gpu_address)
        device_free(pool->gpu, pool->gpu_address);
    else if (pool->bytes && pool->is_shareable)
        tl_memory_free(pool->bytes);
    else if (pool->bytes)
        pages_free(pool->bytes, pool->size);
}
