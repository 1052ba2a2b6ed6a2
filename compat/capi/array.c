#include "array.h"

#include <stdlib.h>
#include <string.h>

static bool set_capacity(struct array *array, size_t capacity, size_t item_size)
{
    void *at = reallocarray(array->at, capacity, item_size);
    if (!at)
        return false;
    array->at = at;
    array->capacity = capacity;
    return true;
}

bool array_resize(struct array *array, size_t count, size_t item_size)
{
    size_t doubled = 2 * array->capacity;
    if (count > array->capacity &&
        !set_capacity(array, count > doubled ? count : doubled, item_size))
        return false;
    if (count > array->count)
        memset((char *)array->at + array->count * item_size, 0, (count - array->count) * item_size);
    array->count = count;
    return true;
}

void *array_append(struct array *array, size_t item_size)
{
    if (!array_resize(array, array->count + 1, item_size))
        return NULL;
    return (char *)array->at + (array->count - 1) * item_size;
}

void array_trim(struct array *array, size_t item_size)
{
    if (array->count) {
        set_capacity(array, array->count, item_size);
    } else {
        free(array->at);
        *array = (struct array){0};
    }
}
