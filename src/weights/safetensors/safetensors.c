/* Reading safetensors headers and indexes with Jansson. */
#include "weights/safetensors.h"

#include "platform/error.h"
#include "weights/dtypes.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static tl_status parse(const char *json, size_t size, json_t **root)
{
    json_error_t error;
    *root = json_loadb(json, size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
    if (!*root && json_error_code(&error) == json_error_out_of_memory)
        return FAIL_NO_MEMORY("a header");
    if (!*root)
        return FAIL(TL_ERR_METADATA, "its JSON is wrong at byte %d: %s", error.position,
                    error.text);
    return json_is_object(*root) ? TL_OK : FAIL(TL_ERR_METADATA, "its JSON is not an object");
}

static bool read_count(const json_t *value, uint64_t *count)
{
    *count = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

/* NULL for anything but a string without zero bytes. */
static const char *text_of(const json_t *value)
{
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

static tl_status read_entry(const char *name, const json_t *fields, struct safetensors_entry *entry)
{
    const json_t *shape = json_object_get(fields, "shape");
    const json_t *offsets = json_object_get(fields, "data_offsets");
    *entry = (struct safetensors_entry){name, text_of(json_object_get(fields, "dtype")),
                                        .rank = json_array_size(shape)};
    bool is_sound = entry->dtype_name && json_is_array(shape) && json_array_size(offsets) == 2 &&
                    read_count(json_array_get(offsets, 0), &entry->begin) &&
                    read_count(json_array_get(offsets, 1), &entry->end) &&
                    entry->begin <= entry->end;
    entry->dtype = is_sound ? dtype_from_safetensors(entry->dtype_name) : 0;
    uint64_t bytes = tl_dtype_size(entry->dtype), size;
    for (size_t axis = 0; is_sound && axis < entry->rank; axis++) {
        is_sound = read_count(json_array_get(shape, axis), &size);
        /* The file counts FP4 values, and torch the bytes that hold two. */
        if (entry->dtype == TL_DTYPE_FLOAT4_E2M1FN_X2 && axis == entry->rank - 1) {
            entry->dtype = size % 2 ? 0 : entry->dtype;
            size /= 2;
        }
        is_sound &= !__builtin_mul_overflow(bytes, size, &bytes);
        if (axis < TL_MAX_DIMENSIONS)
            entry->shape[axis] = size;
    }
    if (!is_sound)
        return FAIL(TL_ERR_METADATA, "'%.300s' lacks a valid dtype, shape or data_offsets", name);
    if (entry->dtype && bytes != entry->end - entry->begin)
        return FAIL(TL_ERR_METADATA,
                    "'%.300s' has %" PRIu64 " bytes, and its dtype and shape need %" PRIu64, name,
                    entry->end - entry->begin, bytes);
    return TL_OK;
}

static int by_offsets(const void *left, const void *right)
{
    const struct safetensors_entry *a = left, *b = right;
    return a->begin != b->begin ? (a->begin > b->begin) - (a->begin < b->begin)
                                : (a->end > b->end) - (a->end < b->end);
}

static tl_status check_places(const struct safetensors_entry *entries, size_t count,
                              uint64_t data_size)
{
    uint64_t end = 0;
    for (const struct safetensors_entry *at = entries; at < entries + count; end = at++->end) {
        if (at->end > data_size)
            return FAIL(TL_ERR_METADATA, "it is %" PRIu64 " bytes too short for '%.300s'",
                        at->end - data_size, at->name);
        if (at->begin < end)
            return FAIL(TL_ERR_METADATA, "'%.300s' overlaps '%.300s'", at->name, at[-1].name);
        if (at->begin > end)
            return FAIL(TL_ERR_METADATA, "%" PRIu64 " bytes before '%.300s' belong to no tensor",
                        at->begin - end, at->name);
    }
    if (end < data_size)
        return FAIL(TL_ERR_METADATA, "%" PRIu64 " bytes after '%.300s' belong to no tensor",
                    data_size - end, count ? entries[count - 1].name : "its header");
    return TL_OK;
}

static tl_status read_header(const char *json, size_t size, uint64_t data_size,
                             void (*visit)(void *, const struct safetensors_entry *),
                             void *argument)
{
    json_t *root;
    tl_status status = parse(json, size, &root);
    struct safetensors_entry *entries = malloc((json_object_size(root) + 1) * sizeof *entries);
    size_t count = 0;
    if (!status && !entries)
        status = FAIL_NO_MEMORY("a header");
    for (void *at = json_object_iter(root); at && !status; at = json_object_iter_next(root, at)) {
        if (strcmp(json_object_iter_key(at), "__metadata__") != 0)
            status =
                read_entry(json_object_iter_key(at), json_object_iter_value(at), &entries[count++]);
    }
    if (!status) {
        qsort(entries, count, sizeof *entries, by_offsets);
        status = check_places(entries, count, data_size);
    }
    for (size_t i = 0; i < count && !status; i++)
        visit(argument, &entries[i]);
    free(entries);
    json_decref(root);
    return status;
}

static bool stays_below(const char *path)
{
    return path && *path && *path != '/' && strncmp(path, "../", 3) != 0 && !strstr(path, "/../");
}

static tl_status read_index(const char *json, size_t size,
                            void (*visit)(void *, const char *, const char *), void *argument)
{
    size_t mark = size >= 3 && !memcmp(json, BYTE_ORDER_MARK, 3) ? 3 : 0;
    json_t *root;
    tl_status status = parse(json + mark, size - mark, &root);
    json_t *map = json_object_get(root, "weight_map");
    if (!status && !json_is_object(map))
        status = FAIL(TL_ERR_METADATA, "it has no weight_map");
    for (void *at = json_object_iter(map); at && !status; at = json_object_iter_next(map, at)) {
        const char *name = json_object_iter_key(at), *file = text_of(json_object_iter_value(at));
        if (stays_below(file))
            visit(argument, name, file);
        else
            status = FAIL(TL_ERR_METADATA, "for '%.300s' it names no file within its folder", name);
    }
    json_decref(root);
    return status;
}

TL_PLUGIN_EXPORT const struct safetensors_table tl_safetensors_plugin = {
    {sizeof tl_safetensors_plugin, tl_last_error}, read_header, read_index};
