/* The table of the safetensors plugin, which parses and checks the format's JSON. */
#pragma once

#include <towline/plugin.h>
#include <towline/weights.h>

#define MAX_SAFETENSORS_JSON 100000000 /* bytes; the format's own limit on a header */

/* An entry lasts only for the call that is given it. */
struct safetensors_entry {
    const char *name, *dtype_name;
    tl_dtype dtype; /* 0 if Towline has no such type */
    size_t rank;    /* `shape` is set only up to TL_MAX_DIMENSIONS */
    uint64_t shape[TL_MAX_DIMENSIONS];
    uint64_t begin, end; /* in the bytes that follow the header */
};

/* Errors: TL_ERR_METADATA, with a message that goes on from "'FILE' is damaged: ". */
struct safetensors_table {
    tl_plugin plugin;
    /* Checks that the tensors fill `data_size` bytes exactly, and then visits them in file order.
     */
    tl_status (*read_header)(const char *json, size_t size, uint64_t data_size,
                             void (*visit)(void *argument, const struct safetensors_entry *entry),
                             void *argument);
    /* Each file is a relative path that stays below the index's folder. */
    tl_status (*read_index)(const char *json, size_t size,
                            void (*visit)(void *argument, const char *name, const char *file),
                            void *argument);
};
