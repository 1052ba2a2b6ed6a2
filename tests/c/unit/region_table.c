/* The region table, against a search of every region. */
#include "region/region_table.h"
#include "support/fixture.h"

#define SLOTS 200

static struct region *regions[SLOTS];

static void assert_finds_best_cover(const struct region_table *table, uint64_t address,
                                    uint64_t size)
{
    const struct region *found = region_by_range(table, address, size);
    require(!found ||
            (address >= found->address && address + size <= found->address + found->size));
    for (size_t i = 0; i < SLOTS; i++) {
        const struct region *other = regions[i];
        if (!other || address < other->address || address + size > other->address + other->size)
            continue;
        require(found && found->seen >= other->seen);
        if (found->seen == other->seen)
            require(found->flags < other->flags ||
                    (found->flags == other->flags && found->size <= other->size));
    }
}

TEST(lookups_match_a_plain_search_as_regions_come_and_go)
{
    struct region_table table = {.seed = 1};
    size_t count = 0;
    for (int round = 0; round < ROUNDS(50000, 5000); round++) {
        size_t slot = random_below(SLOTS);
        char name[16];
        size_t length = slot % 2 ? (size_t)snprintf(name, sizeof name, "region %zu", slot) : 0;
        struct region *region = regions[slot];
        if (length)
            assert_ptr_equal(region_by_name(&table, name), region);
        if (region) {
            assert_ptr_equal(region_by_key(&table, region->key), region);
            region_table_remove(&table, region);
            assert_null(region_by_key(&table, region->key));
            free(region);
            regions[slot] = NULL;
            count--;
        } else {
            region = region_new(random_next(), 8 * random_below(100), 8 * random_below(12),
                                (uint32_t)random_below(2), name, length);
            require(region);
            region->seen = random_below(2);
            require(region_table_add(&table, regions[slot] = region));
            count++;
        }
        assert_int_equal(region_table_count(&table), count);
        assert_finds_best_cover(&table, random_below(900), random_below(50));
    }
    assert_null(region_by_range(&table, 8, UINT64_MAX));
    region_table_free(&table);
    assert_int_equal(region_table_count(&table), 0);
}

static size_t depth_of(const struct region *tree)
{
    if (!tree)
        return 0;
    size_t left = depth_of(tree->left), right = depth_of(tree->right);
    return 1 + MAX(left, right);
}

TEST(regions_added_in_order_keep_the_tree_shallow)
{
    struct region_table table = {.seed = 1};
    for (uint64_t i = 1; i <= 20000; i++)
        require(region_table_add(&table, region_new(i, i * 100, 100, 0, "", 0)));
    assert_in_range(depth_of(table.by_address), 15, 60);
    region_table_free(&table);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(lookups_match_a_plain_search_as_regions_come_and_go),
        CASE(regions_added_in_order_keep_the_tree_shallow),
    };
    return RUN_SUITE(tests, "shm");
}
