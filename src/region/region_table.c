#include "region/region_table.h"

#include "platform/system.h"
#include "platform/util.h"

#include <inttypes.h>
#include <stdio.h>

tl_status region_random_keys(uint64_t *keys, size_t count)
{
    tl_status status = system_random(keys, count * sizeof *keys);
    for (size_t i = 0; i < count && !status; i++)
        keys[i] += !keys[i];
    return status;
}

struct region *region_new(uint64_t key, uint64_t address, uint64_t size, uint32_t flags,
                          const char *name, size_t name_length)
{
    struct region *region = malloc(sizeof *region + name_length + 1);
    if (!region)
        return NULL;
    *region = (struct region){.key = key, .address = address, .size = size, .flags = flags};
    memcpy(region->name, name, name_length);
    region->name[name_length] = '\0';
    return region;
}

const char *region_format(const struct region *region, char text[REGION_TEXT_SIZE])
{
    if (!region)
        snprintf(text, REGION_TEXT_SIZE, "a region");
    else if (region->label)
        snprintf(text, REGION_TEXT_SIZE, "item '%.*s'", TL_MAX_NAME, region->label);
    else if (*region->name)
        snprintf(text, REGION_TEXT_SIZE, "region '%s'", region->name);
    else
        snprintf(text, REGION_TEXT_SIZE, "the region at %#" PRIx64, region->address);
    return text;
}

static bool precedes(const struct region *a, const struct region *b)
{
    return a->address != b->address ? a->address < b->address : a->key < b->key;
}

static struct region *refreshed(struct region *node)
{
    node->subtree_end = node->address + node->size;
    if (node->left)
        node->subtree_end = MAX(node->subtree_end, node->left->subtree_end);
    if (node->right)
        node->subtree_end = MAX(node->subtree_end, node->right->subtree_end);
    return node;
}

static void split(struct region *tree, const struct region *pivot, struct region **before,
                  struct region **after)
{
    if (!tree) {
        *before = *after = NULL;
    } else if (precedes(tree, pivot)) {
        split(tree->right, pivot, &tree->right, after);
        *before = refreshed(tree);
    } else {
        split(tree->left, pivot, before, &tree->left);
        *after = refreshed(tree);
    }
}

static struct region *joined(struct region *before, struct region *after)
{
    if (!before || !after)
        return before ? before : after;
    if (before->priority > after->priority) {
        before->right = joined(before->right, after);
        return refreshed(before);
    }
    after->left = joined(before, after->left);
    return refreshed(after);
}

static struct region *with(struct region *tree, struct region *region)
{
    if (!tree || region->priority > tree->priority) {
        split(tree, region, &region->left, &region->right);
        return refreshed(region);
    }
    struct region **side = precedes(region, tree) ? &tree->left : &tree->right;
    *side = with(*side, region);
    tree->subtree_end = MAX(tree->subtree_end, region->address + region->size);
    return tree;
}

static struct region *without(struct region *tree, const struct region *region)
{
    if (tree == region)
        return joined(tree->left, tree->right);
    struct region **side = precedes(region, tree) ? &tree->left : &tree->right;
    *side = without(*side, region);
    return refreshed(tree);
}

bool region_table_add(struct region_table *table, struct region *region)
{
    HASH_ADD(by_key, table->by_key, key, sizeof region->key, region);
    if (!HASH_ADDED(region, by_key))
        return false;
    if (*region->name) {
        HASH_ADD_KEYPTR(by_name, table->by_name, region->name, strlen(region->name), region);
        if (!HASH_ADDED(region, by_name)) {
            HASH_DELETE(by_key, table->by_key, region);
            return false;
        }
    }
    region->number = ++table->last_number;
    region->priority = XXH3_64bits_withSeed(&region->key, sizeof region->key, table->seed);
    table->by_address = with(table->by_address, region);
    return true;
}

void region_table_remove(struct region_table *table, struct region *region)
{
    HASH_DELETE(by_key, table->by_key, region);
    if (*region->name)
        HASH_DELETE(by_name, table->by_name, region);
    table->by_address = without(table->by_address, region);
}

void region_table_free(struct region_table *table)
{
    HASH_CLEAR(by_name, table->by_name);
    HASH_DESTROY_ALL(by_key, table->by_key, free);
    table->by_address = NULL;
}

size_t region_table_count(const struct region_table *table)
{
    return HASH_CNT(by_key, table->by_key);
}

struct region *region_by_key(const struct region_table *table, uint64_t key)
{
    struct region *region;
    HASH_FIND(by_key, table->by_key, &key, sizeof key, region);
    return region;
}

struct region *region_by_name(const struct region_table *table, const char *name)
{
    struct region *region;
    HASH_FIND(by_name, table->by_name, name, strlen(name), region);
    return region;
}

static bool is_better(const struct region *region, const struct region *best, bool wants_reach)
{
    if (!best)
        return true;
    if (wants_reach && region->address + region->size != best->address + best->size)
        return region->address + region->size > best->address + best->size;
    if (region->is_gone != best->is_gone)
        return best->is_gone;
    if (region->seen != best->seen)
        return region->seen > best->seen;
    if ((region->flags ^ best->flags) & TL_REGION_READ_ONLY)
        return best->flags & TL_REGION_READ_ONLY;
    return region->size < best->size;
}

struct search {
    uint64_t start, end;
    uint64_t last_number; /* 0 admits every region */
    int gpu;
    bool wants_reach; /* the best is the one that ends last */
    struct region *best;
};

static bool is_admitted(const struct search *search, const struct region *region)
{
    return !search->last_number || (region->number <= search->last_number && !region->is_gone &&
                                    TL_REGION_GPU(region->flags) == search->gpu);
}

static void find_best_cover(struct region *tree, struct search *search)
{
    for (; tree && tree->subtree_end >= search->end; tree = tree->left) {
        if (tree->address > search->start)
            continue;
        if (tree->address + tree->size >= search->end && is_admitted(search, tree) &&
            is_better(tree, search->best, search->wants_reach))
            search->best = tree;
        find_best_cover(tree->right, search);
    }
}

struct region *region_substitute(const struct region_table *table, uint64_t address, uint64_t size,
                                 int gpu, uint64_t last_number)
{
    struct search search = {address, address + size, last_number, gpu};
    if (size <= UINT64_MAX - address)
        find_best_cover(table->by_address, &search);
    return search.best;
}

struct region *region_reaching_from(const struct region_table *table, uint64_t address, int gpu,
                                    uint64_t last_number)
{
    struct search search = {address, address + 1, last_number, gpu, true};
    find_best_cover(table->by_address, &search);
    return search.best;
}

struct region *region_by_range(const struct region_table *table, uint64_t address, uint64_t size)
{
    return region_substitute(table, address, size, -1, 0);
}
