/* A piece is a range of one region, in its owner's addresses. A request carries a bounded list. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_PIECES 512

struct piece {
    uint64_t key, address, size;
};

static inline bool piece_continues(const struct piece *before, const struct piece *piece)
{
    return before->address + before->size == piece->address && before->key == piece->key;
}

struct pieces {
    size_t count;
    uint64_t bytes;
    struct piece at[MAX_PIECES];
};
