/* The gather kernel's own logic, on the host's emulation of a GPU. */
#include "memory/device/gather.h"
#include "emulation/emulation.h"
#include "memory/device/kernels.h"
#include "support/check.h"

#define GUARD 0xee

struct launch {
    struct segment *list;
    unsigned count;
    union gather_run (*shared)[2];
};

static void kernel(void *argument)
{
    const struct launch *launch = argument;
    gather(launch->list, launch->count, launch->shared[tl_block_index()]);
}

/* Sizes crowd around the edges of tiles, words and segments. */
static unsigned random_size(unsigned most)
{
    unsigned size = (unsigned)random_below(most) + 1;
    if (random_below(2))
        size = roundup(size, random_below(2) ? TILE_BYTES : 16) + (unsigned)random_below(3) - 1;
    return MIN(size, most);
}

/* The list is exactly as long as it should be, for AddressSanitizer. Each source is an allocation
 * that ends where it does, and guard bytes lie between the destinations. */
static void check(struct grid grid, unsigned count, unsigned most, bool is_aligned)
{
    struct launch launch = {allocate(count * sizeof *launch.list), count,
                            allocate(grid.blocks * sizeof *launch.shared)};
    size_t pool_size = count * ((size_t)most + 48) + 16, at = 0;
    uint8_t *pool = memset(allocate(pool_size), GUARD, pool_size);
    uint8_t *expected = memset(allocate(pool_size), GUARD, pool_size);
    uint8_t **sources = allocate(count * sizeof *sources);
    uint32_t *order = allocate(count * sizeof *order);
    random_order(order, count);
    for (unsigned i = 0; i < count; i++) {
        unsigned size = random_size(most);
        size_t skew = is_aligned ? 0 : random_below(16);
        at = is_aligned ? roundup(at + 1, 16) : at + random_below(32);
        sources[i] = allocate(skew + size);
        fill_pattern(sources[i] + skew, size, random_next());
        memcpy(expected + at, sources[i] + skew, size);
        launch.list[order[i]] = (struct segment){(uintptr_t)pool + at, (uintptr_t)sources[i] + skew,
                                                 size, UINT16_MAX, UINT16_MAX};
        at += size;
    }
    emulate(grid, kernel, &launch);
    assert_same_bytes(pool, expected, pool_size);
    for (unsigned i = 0; i < count; i++)
        free(sources[i]);
    free(sources);
    free(order);
    free(expected);
    free(pool);
    free(launch.shared);
    free(launch.list);
}

TEST(every_length_of_list_around_a_run_is_copied)
{
    random_seed(1);
    const unsigned counts[] = {1, 2, 3, 31, 32, 33, 63, 64, 65, 97, 200};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        check((struct grid){1, RUN_WORDS, 32}, counts[i], i % 2 ? 40 : SEGMENT_BYTES, false);
}

TEST(random_lists_are_copied_on_random_grids)
{
    random_seed(2);
    const unsigned sizes[] = {1, 100, TILE_BYTES + 1, SEGMENT_BYTES};
    for (int round = 0; round < ROUNDS(40, 8); round++) {
        struct grid grid = {1 + (unsigned)random_below(5), 128, random_below(2) ? 32 : 64, 1};
        check(grid, 1 + (unsigned)random_below(300), sizes[round % COUNT_OF(sizes)],
              random_below(3) == 0);
    }
}

TEST(the_real_shape_of_a_block_works_with_either_width_of_warp)
{
    random_seed(3);
    for (unsigned lanes = 32; lanes <= 64; lanes *= 2) {
        check((struct grid){2, GATHER_THREADS, lanes, 1}, 141, SEGMENT_BYTES, lanes == 32);
        check((struct grid){2, GATHER_THREADS, lanes, 1}, 1, SEGMENT_BYTES, false);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_length_of_list_around_a_run_is_copied),
        cmocka_unit_test(random_lists_are_copied_on_random_grids),
        cmocka_unit_test(the_real_shape_of_a_block_works_with_either_width_of_warp),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
