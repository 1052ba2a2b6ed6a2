/* Quantising and summing rows on the host, with the widest instructions that it has. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct arithmetic {
    const char *name;
    bool (*is_supported)(void);
    /* bf16 to E4M3, with the bits of a float scale for each 128 channels. */
    void (*quantise)(char *to, uint32_t *scales, const char *from, uint32_t channels, bool rounds);
    /* Sums `size` bytes of bf16 from the rows that are not NULL. NULL weights are all 1. */
    void (*add_rows)(char *to, const char *const *rows, const float *weights, uint32_t count,
                     uint32_t size);
};

/* Best first; the last is portable, and the one after it has no name. All give the same bits. */
extern const struct arithmetic arithmetics[];

const struct arithmetic *arithmetic_in_use(void);
