/* A piece is a range of one region, in its owner's addresses. A request carries a bounded list. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define MAX_PIECES 512

struct piece {
    uint64_t key, address, size;
};

struct pieces {
    size_t count;
    uint64_t bytes;
    struct piece at[MAX_PIECES];
};
