/* Building and consuming a tl_vector. */
#pragma once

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
