/* A growing array, which reports a lack of memory. All zero is an empty one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct array {
    void *at;
    size_t count, capacity;
};

/* New items are zeroed. On failure the array is unchanged. */
bool array_resize(struct array *array, size_t count, size_t item_size);

/* The new item, zeroed; NULL on failure. */
void *array_append(struct array *array, size_t item_size);

/* Gives spare capacity back. */
void array_trim(struct array *array, size_t item_size);
