#include "pool.h"

#include "platform/error.h"
#include "platform/util.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

#define WORD sizeof(uint64_t)
#define BATCH (4 * KIB)

uint64_t random_at(uint64_t seed, uint64_t position)
{
    uint64_t value = (position + (seed << 40) + seed) * 0x9e3779b97f4a7c15;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
    return value ^ value >> 32;
}

/* Up to BATCH bytes of a pool's contents, somewhere in `words`. */
static const char *generate(uint64_t words[BATCH / WORD + 1], uint64_t seed, uint64_t offset,
                            uint64_t size)
{
    for (uint64_t i = 0; i * WORD < offset % WORD + size; i++)
        words[i] = htole64(random_at(seed, offset / WORD + i));
    return (const char *)words + offset % WORD;
}

void pool_fill(struct pool *pool, uint64_t offset, uint64_t size)
{
    uint64_t words[BATCH / WORD + 1];
    for (uint64_t done = 0; done < size; done += BATCH) {
        uint64_t part = MIN(BATCH, size - done);
        memcpy(pool->bytes + offset + done, generate(words, pool->seed, offset + done, part), part);
    }
}

static bool matches(const char *bytes, uint64_t size, uint64_t seed, uint64_t offset)
{
    uint64_t words[BATCH / WORD + 1];
    for (uint64_t done = 0; done < size; done += BATCH) {
        uint64_t part = MIN(BATCH, size - done);
        if (memcmp(bytes + done, generate(words, seed, offset + done, part), part) != 0)
            return false;
    }
    return true;
}

tl_status pool_create(struct pool *pool, uint64_t size, uint64_t seed, bool shareable)
{
    void *bytes;
    if (shareable) {
        tl_status status = tl_memory_alloc(size, &bytes);
        if (status)
            return status;
    } else {
        bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (bytes == MAP_FAILED)
            return FAIL(TL_ERR_NO_MEMORY, "cannot map a pool of %" PRIu64 " bytes: %m", size);
        madvise(bytes, size, MADV_NOHUGEPAGE);
    }
    *pool = (struct pool){bytes, size, seed, shareable};
    pool_fill(pool, 0, size);
    return TL_OK;
}

void pool_destroy(struct pool *pool)
{
    if (pool->shareable)
        tl_memory_free(pool->bytes);
    else if (pool->bytes)
        munmap(pool->bytes, pool->size);
    *pool = (struct pool){0};
}

bool pool_settle(struct pool *pool, uint64_t offset, uint64_t size, uint64_t source_seed,
                 uint64_t source_offset)
{
    bool right = true;
    for (uint64_t done = 0; done < size; done += BATCH) {
        uint64_t part = MIN(BATCH, size - done);
        right &= matches(pool->bytes + offset + done, part, source_seed, source_offset + done);
        pool_fill(pool, offset + done, part);
    }
    return right;
}

bool pool_is_pristine(const struct pool *pool)
{
    return matches(pool->bytes, pool->size, pool->seed, 0);
}

tl_status check_bytes(bool right, const char *what)
{
    return right ? TL_OK : FAIL(TL_ERR_PROTOCOL, "%s left WRONG BYTES", what);
}
