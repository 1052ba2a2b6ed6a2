/* Building and consuming a tl_vector. */
#pragma once

#include "platform/util.h"

#include <towline/plugin.h>

/* A vector of one range, which may be empty. `storage` must outlive it. */
static inline tl_vector vector_of(struct iovec *storage, const void *start, size_t size)
{
    *storage = (struct iovec){(void *)start, size};
    return (tl_vector){.next = storage, .count = size > 0, .bytes = size};
}

static inline void vector_consume(tl_vector *vector, size_t bytes)
{
    vector->bytes -= bytes;
    while (bytes && bytes >= vector->next->iov_len) {
        bytes -= vector->next->iov_len;
        vector->next++;
        vector->count--;
    }
    if (bytes) {
        vector->next->iov_base = (char *)vector->next->iov_base + bytes;
        vector->next->iov_len -= bytes;
    }
}

/* Moves the front of `vector` into a vector of its own, of at most `capacity` parts and `limit`
 * bytes. */
static inline tl_vector vector_take(tl_vector *vector, struct iovec *parts, size_t capacity,
                                    size_t limit)
{
    tl_vector front = {
        .next = parts, .bulk = vector->bulk, .is_file_backed = vector->is_file_backed};
    while (vector->bytes && front.count < capacity && front.bytes < limit) {
        size_t size = MIN(vector->next->iov_len, limit - front.bytes);
        parts[front.count++] = (struct iovec){vector->next->iov_base, size};
        front.bytes += size;
        vector_consume(vector, size);
    }
    return front;
}
