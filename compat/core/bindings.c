#include "bindings.h"

#include "platform/util.h"

struct id {
    uint64_t number;
    struct binding *bindings, *by_name;
    UT_hash_handle hh;
};

static struct id *find_id(struct id *ids, uint64_t number)
{
    struct id *id;
    HASH_FIND(hh, ids, &number, sizeof number, id);
    return id;
}

struct binding *bindings_of(struct id *ids, uint64_t number)
{
    const struct id *id = find_id(ids, number);
    return id ? id->bindings : NULL;
}

static struct range *find_range(const struct binding *binding, const nx_desc *desc)
{
    struct span span = {desc->address, desc->length};
    struct range *range;
    HASH_FIND(hh, binding->ranges, &span, sizeof span, range);
    return range;
}

static void clear_index(struct binding *binding)
{
    free(binding->index);
    binding->index = NULL;
}

static struct binding *find_binding(const struct id *id, const char *name)
{
    struct binding *binding;
    HASH_FIND_STR(id->by_name, name, binding);
    return binding;
}

static struct binding *add_binding(struct id *id, const char *name)
{
    struct binding *binding = calloc(1, sizeof *binding + strlen(name) + 1);
    if (!binding)
        return NULL;
    memcpy(binding->name, name, strlen(name) + 1);
    binding->id = id;
    HASH_ADD_STR(id->by_name, name, binding);
    if (!HASH_ADDED(binding, hh)) {
        free(binding);
        return NULL;
    }
    DL_APPEND(id->bindings, binding);
    return binding;
}

static void unlink_binding(struct id *id, struct binding *binding)
{
    HASH_DEL(id->by_name, binding);
    DL_DELETE(id->bindings, binding);
}

static void drop_id_if_unused(struct id **ids, struct id *id)
{
    if (id->bindings)
        return;
    HASH_DEL(*ids, id);
    free(id);
}

struct range *bindings_add(struct id **ids, const nx_desc *desc, const char *name)
{
    struct id *id = find_id(*ids, desc->device) ?: HASH_ADD_NEW(*ids, number, desc->device);
    if (!id)
        return NULL;
    struct span span = {desc->address, desc->length};
    struct binding *binding = find_binding(id, name) ?: add_binding(id, name);
    struct range *range =
        binding ? find_range(binding, desc) ?: HASH_ADD_NEW(binding->ranges, span, span) : NULL;
    if (range) {
        range->binding = binding;
        range->times++;
        range->pending++;
        clear_index(binding);
        DL_DELETE(id->bindings, binding);
        DL_APPEND(id->bindings, binding);
    } else if (binding && !binding->ranges) {
        unlink_binding(id, binding);
        free(binding);
    }
    drop_id_if_unused(ids, id);
    return range;
}

static struct range *claim(const struct binding *binding, const nx_desc *desc)
{
    struct range *range = binding ? find_range(binding, desc) : NULL;
    if (!range || range->pending == range->times)
        return NULL;
    range->pending++;
    return range;
}

struct range *bindings_claim(struct id *ids, const nx_desc *desc, const char *name)
{
    const struct id *id = find_id(ids, desc->device);
    if (!id)
        return NULL;
    struct range *range = claim(find_binding(id, name), desc);
    for (const struct binding *each = id->bindings; !range && each; each = each->next)
        range = claim(each, desc);
    return range;
}

void bindings_drop(struct id **ids, struct range *range, struct binding **unbound)
{
    struct binding *binding = range->binding;
    range->pending--;
    if (--range->times)
        return;
    HASH_DEL(binding->ranges, range);
    free(range);
    clear_index(binding);
    if (binding->ranges)
        return;
    unlink_binding(binding->id, binding);
    drop_id_if_unused(ids, binding->id);
    LL_PREPEND(*unbound, binding);
}

static struct reach reach_of(const struct range *range)
{
    struct reach reach = {range->span.start};
    if (__builtin_add_overflow(reach.start, range->span.length ?: ANY_SIZE, &reach.end))
        reach.end = UINT64_MAX;
    return reach;
}

static int compare_starts(const void *first, const void *second)
{
    const struct reach *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

static bool make_index(struct binding *binding, size_t count)
{
    struct reach *index = binding->index = calloc(count, sizeof *index);
    if (!index)
        return false;
    for (const struct range *range = binding->ranges; range; range = range->hh.next)
        *index++ = reach_of(range);
    qsort(index = binding->index, count, sizeof *index, compare_starts);
    for (size_t i = 1; i < count; i++)
        index[i].end = MAX(index[i].end, index[i - 1].end);
    return true;
}

bool binding_covers(struct binding *binding, uint64_t start, uint64_t end)
{
    /* Most requests use just what was registered, which needs no index after each change. */
    if (!binding->index && find_range(binding, &(nx_desc){start, end - start}))
        return true;
    size_t low = 0, high = HASH_COUNT(binding->ranges);
    if (!high || (!binding->index && !make_index(binding, high)))
        return false;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (binding->index[middle].start <= start)
            low = middle + 1;
        else
            high = middle;
    }
    return low && end <= binding->index[low - 1].end;
}

tl_region_id binding_item(const struct binding *binding, uint64_t size)
{
    const struct item *item;
    HASH_FIND(hh, binding->items, &size, sizeof size, item);
    return item ? item->region : 0;
}

bool binding_add_item(struct binding *binding, uint64_t size, tl_region_id region)
{
    struct item *item = HASH_ADD_NEW(binding->items, size, size);
    if (item)
        item->region = region;
    return item;
}

void binding_free(struct binding *binding)
{
    HASH_DESTROY_ALL(hh, binding->ranges, free);
    HASH_DESTROY_ALL(hh, binding->items, free);
    free(binding->index);
    free(binding);
}

static void free_id(struct id *id)
{
    HASH_DESTROY_ALL(hh, id->by_name, binding_free);
    free(id);
}

void bindings_free(struct id **ids)
{
    HASH_DESTROY_ALL(hh, *ids, free_id);
}
